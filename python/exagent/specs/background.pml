/* A conversation sends calls to the background, each as a run of its own with a share of its budget.
 *
 * The conversation and each call's run have a journal of their own, and no commit spans two. So each
 * step is guarded only by the journal that it commits to, and by what can no longer change in the
 * other. A step needs somebody to take it: a worker creates the run of a call that has not been
 * launched, and reports one whose run has ended and is not marked as delivered.
 * A call that is judged by what others of its kind did waits until those before it have ended.
 * The budget counts effects. Calls are numbered from 0, in the order of their commits.
 *
 * Broken variants:
 *     HOLDS_NOTHING  ceiling
 *     ALLOTS_IN_TURN ceiling
 *     EXTENDS_FREELY ceiling
 *     ALL_AT_ONCE    judged
 *     REPORTS_AGAIN  counted_once
 *     TELLS_AGAIN    answered_once
 *     LAUNCHES_EARLY live
 *     DELIVERS_EARLY live
 */
#ifndef FAULTS
#define FAULTS 3
#endif
#include "steps.h"

mtype:action = {
    Fund, Ask, Pay, Consume, Forget,
    Detach, DetachAlone, Create, Launch, Allot, Extend, Work, End, Report, Deliver, Tell
};

#define COUNT SCALED(2, 60)

#define UNSENT 0
#define DETACHED 1
#define LAUNCHED 2
#define QUEUED 3
#define TOLD 4      /* Or dropped by a reset. */

#define ABSENT 0
#define GOING 1
#define OVER 2
#define DELIVERED 3

/* The conversation's journal. */
short limit, spent, held;
byte call[COUNT], share[COUNT], sent, queued, forgotten, asked;
bool is_open, is_consuming, is_alone[COUNT];
#ifdef HOLDS_NOTHING
#define LEFT (limit - spent)
#else
#define LEFT (limit - spent - held)
#endif
#define VIEW ((LEFT * 100 + queued) * 10 + is_open)
#define IS_OPEN(n) (call[n] == DETACHED || call[n] == LAUNCHED)

/* What follows from that: the first open call that runs alone, and how many are due a launch. */
byte first_alone, unlaunched;
#define MUST_WAIT(n) (is_alone[n] && first_alone < n)

/* The journals of the open turn, and of the calls' runs. */
byte turn_used, standing[COUNT], allowed[COUNT], used[COUNT];

/* The history: the effects so far, and which outcomes have been counted and told. */
#define COUNTED 1
#define SAID 2
short effects;
byte history[COUNT];
hidden byte each;
bool ceiling = true, counted_once = true, answered_once = true, judged = true;

#ifdef ALLOTS_IN_TURN
#define MAY_ALLOT true
#else
#define MAY_ALLOT (!is_open)
#endif
#ifdef EXTENDS_FREELY
#define MAY_EXTEND(n) (allowed[n] < 2)
#else
#define MAY_EXTEND(n) (allowed[n] < share[n])
#endif
#ifdef ALL_AT_ONCE
#define IS_HELD_BACK(n) false
#else
#define IS_HELD_BACK(n) MUST_WAIT(n)
#endif
#ifdef REPORTS_AGAIN
#define MAY_REPORT(n) true
#else
#define MAY_REPORT(n) IS_OPEN(n)
#endif
#ifdef TELLS_AGAIN
#define MAY_TELL(n) (call[n] >= QUEUED)
#else
#define MAY_TELL(n) (call[n] == QUEUED)
#endif
#ifdef LAUNCHES_EARLY
#define MAY_LAUNCH(n) true
#else
#define MAY_LAUNCH(n) (standing[n] != ABSENT)
#endif
#ifdef DELIVERS_EARLY
#define MAY_DELIVER(n) true
#else
#define MAY_DELIVER(n) (!IS_OPEN(n))
#endif

inline look_over_calls() {
    d_step {
        first_alone = COUNT; unlaunched = 0;
        for (each : 0 .. COUNT - 1) {
            first_alone = (first_alone == COUNT && is_alone[each] && IS_OPEN(each) -> each : first_alone);
            unlaunched = unlaunched + (call[each] == DETACHED && !IS_HELD_BACK(each))
        }
        skip
    }
}

inline detach(alone) {
    share[n] = (LEFT > 0); held = held + share[n]; call[n] = DETACHED; is_alone[n] = alone; sent++;
    look_over_calls()
}

inline take_effect() {
    effects++; HOLDS(ceiling, effects <= limit)
}

/* The calls' own processes come first, so that each has its call's number. */
active [COUNT] proctype Call() {
    byte n = _pid;
end:
    do
    :: atomic { STEP(Detach, n) && n == sent && is_consuming -> detach(false); SHOWS(VIEW) }
    :: atomic { STEP(DetachAlone, n) && n == sent && is_consuming -> detach(true); SHOWS(VIEW) }
    /* One that is held back gets its run only in order to be cancelled. */
    :: atomic { STEP(Create, n) && call[n] == DETACHED && standing[n] == ABSENT ->
        standing[n] = GOING; allowed[n] = (IS_HELD_BACK(n) -> 0 : share[n]); SHOWS(0) }
    :: atomic { STEP(Launch, n) && call[n] == DETACHED && !IS_HELD_BACK(n) && MAY_LAUNCH(n) ->
        call[n] = LAUNCHED; is_consuming = false; look_over_calls(); SHOWS(VIEW) }
    :: atomic { STEP(Allot, n) && IS_OPEN(n) && share[n] == used[n] && LEFT > 0 && MAY_ALLOT ->
        share[n]++; held++; is_consuming = false; SHOWS(VIEW) }
    :: atomic { STEP(Extend, n) && standing[n] == GOING && !IS_HELD_BACK(n) && MAY_EXTEND(n) ->
        allowed[n]++; SHOWS(allowed[n]) }
    :: atomic { STEP(Work, n) && standing[n] == GOING && used[n] < allowed[n] ->
        used[n]++; HOLDS(judged, !MUST_WAIT(n)); take_effect(); SHOWS(0) }
    :: atomic { STEP(End, n) && standing[n] == GOING -> standing[n] = OVER; SHOWS(0) }
    :: atomic { STEP(Report, n) && standing[n] == OVER && MAY_REPORT(n) ->
        HOLDS(counted_once, !(history[n] & COUNTED)); history[n] = history[n] | COUNTED;
        held = held - share[n]; spent = spent + used[n]; is_consuming = false;
        call[n] = (n < forgotten -> TOLD : QUEUED); queued = queued + (n >= forgotten);
        look_over_calls(); SHOWS(VIEW) }
    :: atomic { STEP(Deliver, n) && standing[n] == OVER && MAY_DELIVER(n) ->
        standing[n] = DELIVERED; SHOWS(0) }
    :: atomic { STEP(Tell, n) && MAY_TELL(n) && !is_open && unlaunched == 0 ->
        HOLDS(answered_once, !(history[n] & SAID)); history[n] = history[n] | SAID;
        call[n] = TOLD; queued--; is_open = true; is_consuming = false; SHOWS(VIEW) }
    od
}

active proctype Conversation() {
    byte more;
end:
    do
    :: atomic { STEP_WITH(Fund, 1, 255) && MAY_FAIL ->
        FAIL; ARGUMENT(more, 1, 1); limit = limit + more; more = 0; is_consuming = false; SHOWS(VIEW) }
    :: atomic { STEP(Ask, 0) && !is_open && unlaunched == 0 && asked < SCALED(2, 255) ->
        asked++; is_open = true; is_consuming = false; SHOWS(VIEW) }
    /* A turn may have all that is left, and what it has used is known only when it is consumed. */
    :: atomic { STEP(Pay, 0) && is_open && turn_used < LEFT -> turn_used++; take_effect(); SHOWS(0) }
    :: atomic { STEP(Consume, 0) && is_open ->
        spent = spent + turn_used; turn_used = 0; is_open = false; is_consuming = true; SHOWS(VIEW) }
    :: atomic { STEP(Forget, 0) && !is_open && MAY_FAIL ->
        FAIL;
        d_step {
            for (each : 0 .. COUNT - 1) {
                call[each] = (call[each] == QUEUED -> TOLD : call[each])
            }
            queued = 0; forgotten = sent; is_consuming = false
        }
        SHOWS(VIEW) }
    od
}

SETTLES(held == 0 && queued == 0 && !is_open && !IS_OPEN(0) && !IS_OPEN(1))
