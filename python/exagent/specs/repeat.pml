/* A model makes three writes in order: two in one response, and then one more.
 *
 * Each has one of two sets of arguments. A predicate wants approval once CAP writes have landed. A
 * call that is identical to the one before it is not run, and needs a person if the model insists.
 *
 * Broken variants:
 *     JUDGED_ONCE     judged
 *     NO_REPEAT_CHECK unrepeated
 *     NEVER_ASKS      live
 */

#ifndef FAULTS
#define FAULTS 4
#endif
#include "steps.h"

mtype:action = { Begin, Weigh, Stop, Skip, Insist, Approve, Admit, Land, Doubt, Undo, Succeed, End };

#define CALLS 3
#define CAP 1

#define WAITING 0
#define FLYING 1
#define UNKNOWN 2

/* What an approver was asked about, or has agreed to. */
#define THE_CALL 1
#define THE_REPEAT 2

/* The journal. `standing` is that of the call whose turn it is. */
byte args[CALLS], asked[CALLS], approval[CALLS], turn, standing, previous;
bool fresh[CALLS], warned;
#define VIEW ((turn * 10 + standing) * 10 + previous)

/* The outside world. */
byte landed, latest;
bool may_land, has_landed;
bool judged = true, unrepeated = true;

#define IS_OPEN (args[0] != 0 && turn < CALLS)
#define IS_DUE (IS_OPEN && standing == WAITING)
#ifdef NO_REPEAT_CHECK
#define IS_REPEAT false
#else
#define IS_REPEAT (args[turn] == previous && approval[turn] != THE_REPEAT)
#endif
#ifdef NEVER_ASKS
#define HAS_INSISTED false
#else
#define HAS_INSISTED warned
#endif

inline world_changes() {
#ifdef JUDGED_ONCE
    skip
#else
    fresh[0] = false; fresh[1] = false; fresh[2] = false
#endif
}

inline choose(c) {
    if
    :: args[c] = 1
    :: args[c] = 2
    fi
}

active [CALLS] proctype Call() {
    byte c = _pid;
end:
    do
    /* The predicate can gate a call, and can never let it off again. */
    :: atomic { STEP(Weigh, c) && IS_DUE && c >= turn && (c < 2 || turn == 2) &&
                (!fresh[c] || TRACING) ->
        fresh[c] = true;
        if
        :: landed >= CAP && asked[c] == 0 -> asked[c] = THE_CALL
        :: else
        fi;
        SHOWS(asked[c] != 0) }
    :: atomic { STEP(Approve, c) && IS_OPEN && c >= turn && approval[c] < asked[c] ->
        approval[c] = asked[c]; SHOWS(approval[c]) }
    od
}

active proctype Run() {
end:
    do
    :: atomic { STEP(Begin, 0) && args[0] == 0 ->
        args[0] = 1; choose(1); choose(2); SHOWS(args[1] * 10 + args[2]) }
    :: atomic { STEP(Stop, 0) && IS_OPEN && MAY_FAIL -> FAIL; world_changes(); SHOWS(VIEW) }
    :: atomic { STEP(Skip, 0) && IS_DUE && IS_REPEAT && !warned ->
        warned = true; turn++; SHOWS(VIEW) }
    :: atomic { STEP(Insist, 0) && IS_DUE && IS_REPEAT && HAS_INSISTED && asked[turn] != THE_REPEAT ->
        asked[turn] = THE_REPEAT; SHOWS(VIEW) }
    :: atomic { STEP(Admit, 0) && IS_DUE && fresh[turn] && !IS_REPEAT &&
                approval[turn] == asked[turn] ->
        standing = FLYING; may_land = true; SHOWS(VIEW) }
    :: atomic { STEP(Doubt, 0) && IS_OPEN && standing == FLYING && MAY_FAIL ->
        FAIL; standing = UNKNOWN; SHOWS(VIEW) }
    /* The attempt is known not to have landed. write.pml shows how that is found out. */
    :: atomic { STEP(Undo, 0) && IS_OPEN && standing != WAITING && !has_landed && MAY_FAIL ->
        FAIL; standing = WAITING; may_land = false; SHOWS(VIEW) }
    :: atomic { STEP(Succeed, 0) && IS_OPEN && standing != WAITING && has_landed ->
        previous = args[turn]; warned = false; has_landed = false; standing = WAITING; turn++;
        world_changes(); SHOWS(VIEW) }
    /* A denial, a cancel, or a predicate that has failed. */
    :: atomic { STEP(End, 0) && IS_OPEN && MAY_FAIL ->
        FAIL; may_land = false; turn = CALLS; SHOWS(0) }
    od
}

active proctype World() {
end:
    do
    :: atomic { STEP(Land, 0) && may_land ->
        HOLDS(judged, landed < CAP || approval[turn] != 0);
        HOLDS(unrepeated, args[turn] != latest || approval[turn] == THE_REPEAT);
        may_land = false; has_landed = true; landed++; latest = args[turn]; SHOWS(landed) }
    od
}

SETTLES(turn == CALLS)
