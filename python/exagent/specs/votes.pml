/* One call under an approval policy, from its first validation until it is admitted or is over.
 *
 * There are four people, of whom the last is excluded, and three sets of arguments, which need two
 * approvers, one and three. Anybody may look at the request, and act on what they saw long
 * afterwards, or never. approval.pml has what a deploy does to an approval.
 *
 * Broken variants:
 *     COUNTS_TWICE     quorum
 *     COUNTS_EXCLUDED  quorum
 *     EDIT_KEEPS_VOTES quorum
 *     LAXER_APPLIES    quorum
 *     SKIPS_THE_CHECK  quorum
 *     LATE_VOTES       in_time
 *     NEVER_EXPIRES    live
 */

#ifndef FAULTS
#define FAULTS 7
#endif
#include "steps.h"

mtype:action = { Check, Ask, Admit, Expire, Pass, Cancel, Look, Vote, Approve, Edit, Deny };

#define UNCHECKED 0
#define IDLE 1
#define ASKING 2
#define OVER 3

#define EXCLUDED 3
#define NEEDS(args) (args == 0 -> 2 : (args == 1 -> 1 : 3))
#define COUNT(set) ((set & 1) + (set >> 1 & 1) + (set >> 2 & 1))

/* The journal. `voters` has a bit for each person. */
byte phase, args, needed, voters, votes, serial;
#define VIEW (((phase * 10 + args) * 10 + needed) * 10 + votes)

/* The outside world: who has approved these arguments, and the most that any have needed. */
byte consented, strictest = 2;
bool is_late, quorum = true, in_time = true;

#ifdef COUNTS_TWICE
#define IS_NEW true
#else
#define IS_NEW (!(voters >> p & 1))
#endif
#ifdef COUNTS_EXCLUDED
#define IS_ALLOWED true
#else
#define IS_ALLOWED (p != EXCLUDED)
#endif
#ifdef LAXER_APPLIES
#define CHECKED NEEDS(args)
#else
#define CHECKED (NEEDS(args) > needed -> NEEDS(args) : needed)
#endif
#ifdef SKIPS_THE_CHECK
#define AFTER_AN_EDIT IDLE
#else
#define AFTER_AN_EDIT UNCHECKED
#endif
#ifdef LATE_VOTES
#define IS_OPEN true
#else
#define IS_OPEN (!is_late)
#endif
#ifdef NEVER_EXPIRES
#define EXPIRES false
#else
#define EXPIRES is_late
#endif

#define MAY_DECIDE (phase == ASKING && seen == serial && MAY_FAIL)
#define MAY_APPROVE (MAY_DECIDE && IS_ALLOWED && IS_OPEN)

inline count_vote() {
    FAIL; HOLDS(in_time, !is_late);
    voters = voters | 1 << p; votes++; consented = consented | 1 << p
}

active [4] proctype Person() {
    byte p = _pid, seen, n;
end:
    do
    :: atomic { STEP(Look, p) && phase == ASKING && (seen != serial || TRACING) ->
        seen = serial; SHOWS(VIEW) }
    :: atomic { STEP(Vote, p) && MAY_APPROVE && IS_NEW && votes + 1 < needed ->
        count_vote(); SHOWS(VIEW) }
    :: atomic { STEP(Approve, p) && MAY_APPROVE && IS_NEW && votes + 1 >= needed ->
        count_vote(); phase = IDLE; SHOWS(VIEW) }
    /* The argument is ten times the person, plus the new arguments. */
    :: atomic { STEP_WITH(Edit, 10 * p, 10 * p + 2) && MAY_APPROVE ->
        ARGUMENT(n, 10 * p, 10 * p + 2);
        args = (n % 10 == args -> (args + 1) % 3 : n % 10); n = 0; consented = 0;
        strictest = (NEEDS(args) > strictest -> NEEDS(args) : strictest);
#ifndef EDIT_KEEPS_VOTES
        voters = 0; votes = 0;
#endif
        count_vote(); phase = AFTER_AN_EDIT; SHOWS(VIEW) }
    :: atomic { STEP(Deny, p) && MAY_DECIDE -> FAIL; phase = OVER; SHOWS(phase) }
    od
}

active proctype Run() {
end:
    do
    :: atomic { STEP(Check, 0) && phase == UNCHECKED -> needed = CHECKED; phase = IDLE; SHOWS(VIEW) }
    :: atomic { STEP(Ask, 0) && phase == IDLE && votes < needed ->
        phase = ASKING; serial++; SHOWS(VIEW) }
    :: atomic { STEP(Admit, 0) && phase == IDLE && votes >= needed ->
        HOLDS(quorum, COUNT(consented) >= strictest); phase = OVER; SHOWS(votes) }
    :: atomic { STEP(Pass, 0) && serial > 0 && !is_late -> is_late = true; SHOWS(0) }
    :: atomic { STEP(Expire, 0) && phase == ASKING && EXPIRES -> phase = OVER; SHOWS(phase) }
    :: atomic { STEP(Cancel, 0) && phase != OVER && MAY_FAIL -> FAIL; phase = OVER; SHOWS(phase) }
    od
}

SETTLES(phase == OVER)
