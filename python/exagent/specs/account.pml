/* One account, and the grants that any runs take from it. Each process is one grant at a time.
 *
 * No step changes both the account and a run's journal, and a crash can come between any two.
 * write.pml shows that only a run's owner commits intents, so here each event is one step. Every
 * attempt reserves HOLD dollars. Anybody may settle a grant, from a state of its run that is out
 * of date. A grant that one of its other accounts refuses is undone.
 *
 * Broken variants:
 *     IGNORES_RESERVED   funded
 *     RETURNS_ON_A_TIMER funded
 *     RETURNS_IN_FLIGHT  funded
 *     CROSSES_PERIODS    counted_once
 *     ONLY_OWNER_SETTLES live
 */

#ifndef FAULTS
#define FAULTS 2
#endif
#include "steps.h"

mtype:action = { Set, Period, Reserve, Undo, Record, Admit, End, Relinquish, Leave, TakeOver,
                 Shrink, Close };

#define GRANTS SCALED(2, 12)
#define HOLD 2
#define FREE 0
#define RESERVED 1
#define ACTIVE 2
#define CLOSED 3

/* A step's argument is 1000 times its grant, plus any amount. */
#define WITH(action, least, most) STEP_WITH(action, 1000 * g + (least), 1000 * g + (most))
#define AMOUNT(least, most) ARGUMENT(n, 1000 * g + (least), 1000 * g + (most)); n = n - 1000 * g

/* The account. `taken` is what is spent or reserved in this period, and `claim` a grant's part. */
short limit = SCALED(4, 0), taken, claim[GRANTS];
bool is_open[GRANTS];

/* The outside world: what this period's work has cost or may yet cost, and its highest limit. */
short exposed, highest = SCALED(4, 0);
bool is_present[GRANTS];
byte open_count, busy_count, grants_left = 3;
bool funded = true, counted_once = true;

#ifdef IGNORES_RESERVED
#define ROOM (limit > exposed -> limit - exposed : 0)
#else
#define ROOM (limit > taken -> limit - taken : 0)
#endif
#ifdef RETURNS_ON_A_TIMER
#define IS_OVER (phase != FREE)
#else
#define IS_OVER (phase == CLOSED)
#endif
#ifdef RETURNS_IN_FLIGHT
#define IS_DRAINED true
#else
#define IS_DRAINED (flying == 0)
#endif
#ifdef ONLY_OWNER_SETTLES
#define MAY_SETTLE (is_open[g] && !is_orphan)
#else
#define MAY_SETTLE is_open[g]
#endif

inline settle_at(amount) {
    taken = taken - claim[g] + amount; claim[g] = 0; is_open[g] = false; open_count--;
    HOLDS(counted_once, open_count > 0 || taken == exposed)
}

active [GRANTS] proctype Grant() {
    byte g = _pid, phase;
    short share, used, flying, n;
    bool is_orphan;
end:
    do
    :: atomic { WITH(Reserve, SCALED(HOLD, 0), ROOM) && !is_open[g] && flying == 0 &&
                (phase == FREE || phase == CLOSED) && (grants_left > 0 || TRACING) ->
        AMOUNT(HOLD, ROOM);
        grants_left = SCALED(grants_left - 1, 0); busy_count++;
        phase = RESERVED; share = n; used = 0; is_orphan = false; is_present[g] = true;
        is_open[g] = true; open_count++; claim[g] = n; taken = taken + n; n = 0; SHOWS(taken) }
    :: atomic { WITH(Undo, 0, 0) && phase == RESERVED && is_open[g] ->
        phase = CLOSED; busy_count--; settle_at(0); SHOWS(taken) }

    /* The run's journal. */
    :: atomic { WITH(Record, 0, 0) && phase == RESERVED -> phase = ACTIVE; SHOWS(share) }
    :: atomic { WITH(Admit, 0, 0) && phase == ACTIVE && used + flying + HOLD <= share ->
        flying = flying + HOLD; exposed = exposed + is_present[g] * HOLD;
        HOLDS(funded, exposed <= highest); SHOWS(used + flying) }
    :: atomic { WITH(End, SCALED(1, 0), HOLD) && flying > 0 ->
        AMOUNT(1, HOLD);
        flying = flying - HOLD; used = used + n; exposed = exposed - is_present[g] * (HOLD - n);
        n = 0; SHOWS(used + flying) }
    :: atomic { WITH(Relinquish, 0, 0) && phase == ACTIVE ->
        phase = CLOSED; busy_count--; SHOWS(used + flying) }
    :: atomic { WITH(Leave, 0, 0) && (phase == RESERVED || phase == ACTIVE) ->
        phase = CLOSED; busy_count--; SHOWS(used + flying) }
    :: atomic { WITH(TakeOver, 0, 0) && (phase == RESERVED || phase == ACTIVE) && MAY_FAIL ->
        FAIL; phase = CLOSED; busy_count--; is_orphan = true; SHOWS(used + flying) }

    /* The account again. What was true of a closed grant earlier is no less than what is now. */
    :: atomic { WITH(Shrink, used + flying, claim[g] - SCALED(1, 0)) && IS_OVER && MAY_SETTLE ->
        AMOUNT(used + flying, claim[g] - 1);
        taken = taken - claim[g] + n; claim[g] = n; n = 0; SHOWS(taken) }
    :: atomic { WITH(Close, 0, 0) && IS_OVER && IS_DRAINED && MAY_SETTLE ->
        settle_at(used); SHOWS(taken) }
    od
}

active proctype Account() {
    byte g;
    short n;
end:
    do
    :: atomic { STEP_WITH(Set, SCALED(3, 0), SCALED(5, 999)) && MAY_FAIL ->
        FAIL; ARGUMENT(n, 3, 5); limit = n; highest = (n > highest -> n : highest); n = 0;
        SHOWS(taken) }
    :: atomic { STEP(Period, 0) && MAY_FAIL ->
        FAIL; taken = 0; exposed = 0; highest = limit;
        for (g : 0 .. GRANTS - 1) {
            is_present[g] = false;
#ifndef CROSSES_PERIODS
            is_open[g] = false; claim[g] = 0; open_count = 0
#endif
        }
        g = 0; SHOWS(taken) }
    od
}

SETTLES(open_count == 0 && busy_count == 0)
