/* One attempt, from the commit of its intent to the start of its call.
 *
 * The owner's last look at the store is one step and the start another, and any time may pass
 * between them. The commit is the first look. The owner looks again if the answer to that was a
 * receipt or was slow, and a call that has waited for its thread looks again there. Every look
 * renews the lease.
 *
 * A look is dated here from when the store serves it. The code dates it from when it was sent, and
 * so starts no call that this model would not. In a trace, time is in milliseconds.
 *
 * Broken variants:
 *     NO_LOOK_AFTER_A_RECEIPT     timely
 *     NO_LOOK_AFTER_A_SLOW_ANSWER timely
 *     NO_AGE_LIMIT                timely
 *     DATED_BY_THE_ANSWER         timely
 *     LOOK_DOES_NOT_RENEW         timely
 *     NO_DEADLINE                 timely
 *     NEVER_WITHDRAWS             live
 */

#ifndef FAULTS
#define FAULTS 12
#endif
#include "steps.h"

mtype:action = { Commit, Deadline, Replay, Hear, Look, LookOnThread, Start, Withdraw, Cancel, TakeOver, Tick };

#define QUICK SCALED(1, 100)
#define OLDEST_LOOK (lease / 2)
#define NEVER 2000000000

/* What the store has served, and the owner has yet to hear. */
#define NOTHING 0
#define COMMITTED 1
#define RECEIPT 2
#define NO_NEWS 3
#define NEWS 4

/* The owner. */
byte answer;
int lease, served_at, looked_at;
bool cleared, knows, is_over;

/* The outside world. A cancel is `due` once the owner has had every chance to learn of it. */
int now, lease_end, deadline = NEVER, cancelled_at = NEVER;
bool deposed, is_due;
hidden int amount;
bool timely = true;

#define CANCELLED (cancelled_at != NEVER)
#define IS_OPEN (lease > 0 && !is_over)

#ifdef NO_LOOK_AFTER_A_RECEIPT
#define IS_FIRST_ANSWER (answer == COMMITTED || answer == RECEIPT)
#else
#define IS_FIRST_ANSWER (answer == COMMITTED)
#endif
#ifdef NO_LOOK_AFTER_A_SLOW_ANSWER
#define IS_QUICK true
#else
#define IS_QUICK (now - served_at <= QUICK)
#endif
#ifdef NO_AGE_LIMIT
#define IS_RECENT true
#else
#define IS_RECENT (now - looked_at <= OLDEST_LOOK)
#endif
#ifdef DATED_BY_THE_ANSWER
#define DATE now
#else
#define DATE served_at
#endif
#ifdef LOOK_DOES_NOT_RENEW
#define RENEWED lease_end
#else
#define RENEWED (deposed -> lease_end : now + lease)
#endif
#ifdef NO_DEADLINE
#define IS_IN_TIME true
#else
#define IS_IN_TIME (now < deadline)
#endif
#ifdef NEVER_WITHDRAWS
#define MAY_WITHDRAW false
#else
#define MAY_WITHDRAW (knows || (cleared && !MAY_START) || TRACING)
#endif
#define MAY_START (cleared && IS_RECENT && IS_IN_TIME)

active proctype Owner() {
end:
    do
    :: atomic { STEP_WITH(Commit, 1, NEVER / 2) && lease == 0 ->
        ARGUMENT(lease, 4, 5); lease_end = lease; answer = COMMITTED; SHOWS(0) }
    :: atomic { STEP_WITH(Deadline, 0, NEVER) && IS_OPEN && now == 0 && deadline == NEVER && MAY_FAIL ->
        FAIL; ARGUMENT(deadline, 1, 4); SHOWS(0) }
    /* The acknowledgement was lost, and the store has been sent the commit again. */
    :: atomic { STEP(Replay, 0) && IS_OPEN && (answer == COMMITTED || answer == RECEIPT) && MAY_FAIL ->
        FAIL; answer = RECEIPT; is_due = CANCELLED; SHOWS(0) }
    :: atomic { STEP(Hear, 0) && IS_OPEN && answer != NOTHING ->
        is_due = is_due || (answer <= RECEIPT && now - cancelled_at > QUICK);
        if
        :: answer == NO_NEWS || (IS_FIRST_ANSWER && IS_QUICK) ->
            cleared = true; looked_at = (DATE > looked_at -> DATE : looked_at)
        :: else -> knows = knows || answer == NEWS
        fi;
        answer = NOTHING; SHOWS(0) }
    :: atomic { STEP(Look, 0) && IS_OPEN && answer == NOTHING && ((!cleared && !knows) || MAY_FAIL) ->
        if
        :: cleared || knows -> FAIL
        :: else
        fi;
        answer = (CANCELLED || deposed -> NEWS : NO_NEWS); served_at = now; lease_end = RENEWED;
        SHOWS(deposed) }
    :: atomic { STEP(LookOnThread, 0) && IS_OPEN && (cleared || TRACING) && MAY_FAIL ->
        FAIL; looked_at = (CANCELLED || deposed -> looked_at : now); lease_end = RENEWED;
        SHOWS(deposed) }
    :: atomic { STEP(Start, 0) && IS_OPEN && MAY_START ->
        HOLDS(timely, !deposed && now < deadline && !is_due && now - cancelled_at <= OLDEST_LOOK);
        is_over = true; SHOWS(0) }
    :: atomic { STEP(Withdraw, 0) && IS_OPEN && MAY_WITHDRAW -> is_over = true; SHOWS(0) }
    od
}

active proctype Others() {
end:
    do
    :: atomic { STEP(Cancel, 0) && IS_OPEN && !CANCELLED && MAY_FAIL -> FAIL; cancelled_at = now; SHOWS(0) }
    :: atomic { STEP(TakeOver, 0) && IS_OPEN && !deposed && now >= lease_end -> deposed = true; SHOWS(0) }
    :: atomic { STEP_WITH(Tick, 1, NEVER / 2 - now) && IS_OPEN && MAY_FAIL ->
        FAIL; ARGUMENT(amount, 1, 1); now = now + amount; SHOWS(0) }
    od
}

SETTLES(is_over)
