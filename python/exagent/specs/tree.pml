/* A fail-fast fan of three branches, two at a time, under one budget.
 *
 * Each branch is a paid call that reserves in its own node and in the root at once. When a branch
 * fails, nothing more is opened or admitted; what is in flight drains; the branches that are still
 * open are cancelled; and the root fails with the first failure in definition order. A retry
 * reopens the branches that failed or were cancelled, under the same budget.
 *
 * Broken variants:
 *     NO_SHARED_RESERVATION  ceiling
 *     CHARGES_ONLY_THE_CHILD counted_once
 *     NO_DRAIN               no_invention
 *     ADMITS_WHILE_DRAINING  final
 *     NO_CANCEL              live
 */

#ifndef FAULTS
#define FAULTS 4
#endif
#include "steps.h"

mtype:action = {
    Begin, Open, Admit, Settle, Lose, Succeed, Fail, Drain, Cancel, End, Exhaust, Extend, Halt, Retry
};

#define BRANCHES 3
#define WIDTH 2
#define HOLD 2

#define UNOPENED 0
#define DUE 1
#define FLYING 2
#define RETURNED 3
#define SUCCEEDED 4
#define FAILED 5
#define CANCELLED 6

/* The journal. `cause` is 0 for a root that succeeded, or 1 more than the branch that it names. */
byte branch[BRANCHES], own_spent[BRANCHES], own_held[BRANCHES], spent, held, limit, cause;
bool draining, exhausted, halted, ended;
#define VIEW ((((limit * 100 + spent) * 10 + held) * 10 + branch[0]) * 10 + branch[1]) * 10 + branch[2]

byte charged;
hidden byte amount;
bool ceiling = true, counted_once = true, no_invention = true, final = true;

#define COUNT(standing) ((branch[0] == standing) + (branch[1] == standing) + (branch[2] == standing))
#define OPEN_BRANCHES (COUNT(DUE) + COUNT(FLYING) + COUNT(RETURNED))
#define GOING (limit > 0 && !exhausted && !halted && !ended)
#define ADMITTING (GOING && COUNT(FAILED) == 0)
#define FIRST_FAILURE (branch[0] == FAILED -> 1 : (branch[1] == FAILED -> 2 : 3))

#ifdef NO_SHARED_RESERVATION
#define FITS(b) (spent + own_held[b] + HOLD <= limit)
#else
#define FITS(b) (spent + held + HOLD <= limit)
#endif
#ifdef NO_DRAIN
#define IS_QUIET true
#else
#define IS_QUIET (COUNT(FLYING) == 0)
#endif
#ifdef CHARGES_ONLY_THE_CHILD
#define FOR_THE_ROOT(cost) 0
#else
#define FOR_THE_ROOT(cost) cost
#endif
#ifdef ADMITS_WHILE_DRAINING
#define MAY_ADMIT GOING
#else
#define MAY_ADMIT ADMITTING
#endif
#ifdef NO_CANCEL
#define MAY_CANCEL false
#else
#define MAY_CANCEL (COUNT(FAILED) > 0)
#endif

inline choose(least, most) {
    amount = least;
    do
    :: amount < most -> amount++
    :: break
    od
}

inline settle(b, recorded) {
    charged = charged + amount;
    own_spent[b] = own_spent[b] + recorded; own_held[b] = 0;
    spent = spent + FOR_THE_ROOT(recorded); held = held - HOLD;
    if
    :: branch[b] = RETURNED
    :: MAY_FAIL -> FAIL; branch[b] = DUE
    fi;
    HOLDS(ceiling, charged <= limit);
    HOLDS(counted_once, spent == own_spent[0] + own_spent[1] + own_spent[2] &&
                        held == own_held[0] + own_held[1] + own_held[2]);
    SHOWS(VIEW)
}

active [BRANCHES] proctype Branch() {
    byte b = _pid;
end:
    do
    :: atomic { STEP(Open, b) && ADMITTING && branch[b] == UNOPENED && OPEN_BRANCHES < WIDTH &&
                COUNT(UNOPENED) == BRANCHES - b ->
        branch[b] = DUE; SHOWS(VIEW) }
    :: atomic { STEP(Admit, b) && MAY_ADMIT && branch[b] == DUE && FITS(b) ->
        branch[b] = FLYING; own_held[b] = HOLD; held = held + HOLD;
        HOLDS(ceiling, COUNT(FLYING) <= WIDTH); HOLDS(final, !draining); SHOWS(VIEW) }
    :: atomic { STEP(Settle, b) && branch[b] == FLYING -> choose(0, HOLD); settle(b, amount) }
    :: atomic { STEP(Lose, b) && branch[b] == FLYING -> choose(0, HOLD); settle(b, HOLD) }
    :: atomic { STEP(Succeed, b) && GOING && branch[b] == RETURNED -> branch[b] = SUCCEEDED; SHOWS(VIEW) }
    :: atomic { STEP(Fail, b) && GOING && branch[b] == DUE && MAY_FAIL ->
        branch[b] = FAILED; SHOWS(VIEW) }
    :: atomic { STEP(Cancel, b) && GOING && MAY_CANCEL && IS_QUIET &&
                (branch[b] == DUE || branch[b] == FLYING) ->
        branch[b] = CANCELLED; SHOWS(VIEW) }
    od
}

active proctype Root() {
end:
    do
    :: atomic { STEP(Begin, 0) && limit == 0 -> choose(1, 7); limit = amount; SHOWS(VIEW) }
    :: atomic { STEP(Drain, 0) && GOING && !draining && COUNT(FAILED) > 0 && COUNT(FLYING) > 0 ->
        draining = true; SHOWS(VIEW) }
    :: atomic { STEP(End, 0) && GOING && OPEN_BRANCHES == 0 &&
                (COUNT(FAILED) > 0 || COUNT(SUCCEEDED) == BRANCHES) ->
        ended = true; cause = (COUNT(FAILED) > 0 -> FIRST_FAILURE : 0);
        HOLDS(no_invention, held == 0 && charged <= spent); SHOWS(cause) }
    :: atomic { STEP(Exhaust, 0) && ADMITTING && !FITS(0) && COUNT(DUE) > 0 &&
                COUNT(FLYING) + COUNT(RETURNED) == 0 ->
        exhausted = true; SHOWS(VIEW) }
    :: atomic { STEP(Extend, 0) && limit > 0 && (!ended || cause > 0) && (exhausted || MAY_FAIL) ->
        if
        :: !exhausted -> FAIL
        :: else
        fi;
        limit = limit + 2; exhausted = false; SHOWS(VIEW) }
    :: atomic { STEP(Halt, 0) && limit > 0 && !ended && !halted && MAY_FAIL ->
        FAIL; halted = true; SHOWS(VIEW) }
    :: atomic { STEP(Retry, 0) && ended && cause > 0 && MAY_FAIL ->
        FAIL; ended = false; draining = false; cause = 0;
        for (amount : 0 .. BRANCHES - 1) {
            branch[amount] = (branch[amount] >= FAILED -> DUE : branch[amount])
        }
        SHOWS(VIEW) }
    od
}

SETTLES((ended || halted) && COUNT(FLYING) == 0)
