/* Three paid calls compete for one budget.
 *
 * Each may cost up to HOLD, which it reserves. An attempt that is lost stays charged at that,
 * whatever it really cost, and may be tried again. A person may extend the budget or cancel.
 * A person or new code may lower the limit, which takes back nothing that is spent or reserved.
 *
 * Broken variants:
 *     NO_RESERVATION    ceiling
 *     KEEPS_A_LOST_HOLD counted_once
 *     REFUNDS_A_LOSS    no_invention
 *     REDELIVERY_LOWERS live
 */

#ifndef FAULTS
#define FAULTS 4
#endif
#include "steps.h"

mtype:action = { Begin, Admit, Settle, Lose, Close, Exhaust, Extend, Lower, Halt };

#define CALLS 3
#define HOLD 2

#define DUE 0
#define FLYING 1
#define OVER 2

/* The journal. */
byte call[CALLS], spent, held, limit;
bool exhausted, halted;
#define VIEW ((limit * 100 + spent) * 100 + held)

/* What the outside world has really charged. */
byte charged, first;
/* The most that may be charged: the limit, or what had been admitted when that was lowered. */
byte bound;
hidden byte amount;
bool ceiling = true, counted_once = true, no_invention = true;

#ifdef NO_RESERVATION
#define FITS (spent + HOLD <= limit)
#else
#define FITS (spent + held + HOLD <= limit)
#endif
#ifdef KEEPS_A_LOST_HOLD
#define RELEASED_BY_A_LOSS 0
#else
#define RELEASED_BY_A_LOSS HOLD
#endif
#ifdef REFUNDS_A_LOSS
#define COST_OF_A_LOSS 0
#else
#define COST_OF_A_LOSS HOLD
#endif

#define COUNT(standing) ((call[0] == standing) + (call[1] == standing) + (call[2] == standing))

inline choose(least, most) {
    amount = least;
    do
    :: amount < most -> amount++
    :: break
    od
}

inline set_limit() {
    limit = amount;
    bound = (limit > spent + held -> limit : spent + held)
}

inline settle(c, recorded, released) {
    charged = charged + amount; spent = spent + recorded; held = held - released;
    if
    :: call[c] = OVER
    :: MAY_FAIL -> FAIL; call[c] = DUE
    fi;
    HOLDS(ceiling, charged <= bound);
    HOLDS(no_invention, charged <= spent);
    HOLDS(counted_once, held == HOLD * COUNT(FLYING));
    SHOWS(VIEW * 10 + call[c])
}

active [CALLS] proctype Call() {
    byte c = _pid;
end:
    do
    :: atomic { STEP(Admit, c) && call[c] == DUE && FITS && !exhausted && !halted ->
        call[c] = FLYING; held = held + HOLD; SHOWS(VIEW) }
    :: atomic { STEP(Settle, c) && call[c] == FLYING -> choose(0, HOLD); settle(c, amount, HOLD) }
    :: atomic { STEP(Lose, c) && call[c] == FLYING ->
        choose(0, HOLD); settle(c, COST_OF_A_LOSS, RELEASED_BY_A_LOSS) }
    /* Given up, after a cancel or a failure. */
    :: atomic { STEP(Close, c) && call[c] == DUE && limit > 0 && (halted || MAY_FAIL) ->
        call[c] = OVER; SHOWS(VIEW) }
    od
}

active proctype Run() {
end:
    do
    :: atomic { STEP(Begin, 0) && limit == 0 ->
        choose(1, 7); limit = amount; bound = limit; first = limit; SHOWS(VIEW) }
    /* Work that does not fit first waits for the open reservations. */
    :: atomic { STEP(Exhaust, 0) && limit > 0 && !exhausted && !halted && !FITS &&
                (COUNT(DUE) > 0 || spent > limit) && COUNT(FLYING) == 0 ->
        exhausted = true; SHOWS(VIEW) }
    :: atomic { STEP(Extend, 0) && limit > 0 && (exhausted || MAY_FAIL) ->
        if
        :: !exhausted -> FAIL
        :: else
        fi;
        choose(limit + (TRACING -> 1 : 2), limit + (TRACING -> 20 : 2));
        set_limit(); exhausted = false; SHOWS(VIEW) }
    :: atomic { STEP(Lower, 0) && limit > 0 && MAY_FAIL ->
        FAIL; choose(1, limit); set_limit(); SHOWS(VIEW) }
#ifdef REDELIVERY_LOWERS
    :: atomic { limit > first -> amount = first; set_limit() }
#endif
    :: atomic { STEP(Halt, 0) && limit > 0 && (!halted || TRACING) && MAY_FAIL ->
        FAIL; halted = true; SHOWS(VIEW) }
    od
}

SETTLES(COUNT(OVER) == CALLS)
