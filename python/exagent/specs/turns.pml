/* A conversation answers its messages, one turn at a time.
 *
 * The conversation and each turn's run have a journal of their own, and no commit spans two. Any
 * process may take the next step, however long ago it read either journal, so each step here is
 * guarded only by the journal that it commits to and by what can no longer change in the other.
 * A message that steers may be heard by the open turn. If it is not, it gets a turn of its own.
 * Messages and turns are numbered from 0, in the order of their commits.
 *
 * Broken variants:
 *     QUEUES_AGAIN   answered_once
 *     KEEPS_HEARD    answered_once
 *     ANY_ORDER      in_order
 *     CONSUMES_AGAIN counted_once
 *     NO_SEAL        final
 *     DROPS_UNHEARD  live
 */

#ifndef FAULTS
#define FAULTS 4
#endif
#include "steps.h"

mtype:action = { Queue, Steer, Open, Hear, Create, Fail, Retry, Seal, End, Consume };

#define COUNT SCALED(4, 100)

#define UNSENT 0
#define WAITING 1
#define STEERING 2
#define HEARD 3     /* The open run has heard it. To the conversation it is still in the queue. */
#define TAKEN 4

#define ABSENT 0
#define GOING 1
#define FAILED 2
#define OVER 3

/* The conversation's journal. `head` is the first message that waits and does not steer. */
byte message[COUNT], asked[COUNT], sent, head, turns, queued;
bool is_open;
#define VIEW ((turns * 1000 + queued) * 10 + is_open)

/* The runs' journals. */
byte standing[COUNT];

/* The history: which messages a model has been shown, and which turns have been paid for. */
#define SAID 1
#define COUNTED 2
#define STEERS 4
byte history[COUNT], latest, answered;
hidden byte each;
bool answered_once = true, in_order = true, counted_once = true, final = true;

#ifdef QUEUES_AGAIN
#define IS_NEW(m) (m == sent || (message[m] == TAKEN && turns < COUNT - 1 && MAY_FAIL))
#else
#define IS_NEW(m) (m == sent)
#endif
#ifdef KEEPS_HEARD
#define AFTER_HEARING STEERING
#else
#define AFTER_HEARING TAKEN
#endif
#ifdef DROPS_UNHEARD
#define LEAVES(m) (message[m] == HEARD || message[m] == STEERING)
#else
#define LEAVES(m) (message[m] == HEARD)
#endif
#ifdef ANY_ORDER
#define IS_NEXT(m) (message[m] == WAITING)
#else
#define IS_NEXT(m) (message[m] == WAITING && m == head)
#endif
#ifdef CONSUMES_AGAIN
#define IS_OPEN(t) (is_open && t < turns)
#else
#define IS_OPEN(t) (is_open && t == turns - 1)
#endif
#ifdef NO_SEAL
#define HAS_RESULT(t) (standing[t] >= FAILED)
#else
#define HAS_RESULT(t) (standing[t] == OVER)
#endif

inline find_head() {
    d_step {
        head = 0;
        do
        :: head < sent && message[head] != WAITING -> head++
        :: else -> break
        od;
        skip
    }
}

inline accept(m, how) {
    message[m] = how; queued++; sent = (m == sent -> sent + 1 : sent); find_head()
}

inline say(m) {
    HOLDS(answered_once, !(history[m] & SAID));
    history[m] = history[m] | SAID; answered++
}

/* Each stands for one message, and for the turn of the same number. */
active [COUNT] proctype Number() {
    byte n = _pid;
end:
    do
    :: atomic { STEP(Queue, n) && IS_NEW(n) -> accept(n, WAITING); SHOWS(VIEW) }
    :: atomic { STEP(Steer, n) && n == sent -> accept(n, STEERING); history[n] = history[n] | STEERS; SHOWS(VIEW) }
    :: atomic { STEP(Open, n) && !is_open && turns < COUNT && (IS_NEXT(n) || message[n] == STEERING) ->
        message[n] = TAKEN; queued--; asked[turns] = n; turns++; is_open = true; find_head(); SHOWS(VIEW) }
    :: atomic { STEP(Hear, n) && message[n] == STEERING && turns > 0 && standing[turns - 1] == GOING ->
        message[n] = HEARD; say(n); SHOWS(turns - 1) }

    :: atomic { STEP(Create, n) && n < turns && standing[n] == ABSENT ->
        standing[n] = GOING; say(asked[n]);
        if
        :: !(history[asked[n]] & STEERS) -> HOLDS(in_order, asked[n] >= latest); latest = asked[n]
        :: else
        fi; SHOWS(asked[n]) }
    :: atomic { STEP(Fail, n) && standing[n] == GOING && MAY_FAIL -> FAIL; standing[n] = FAILED; SHOWS(0) }
    :: atomic { STEP(Retry, n) && standing[n] == FAILED ->
        standing[n] = GOING; HOLDS(final, !(history[n] & COUNTED)); SHOWS(0) }
    :: atomic { STEP(Seal, n) && standing[n] == FAILED -> standing[n] = OVER; SHOWS(0) }
    :: atomic { STEP(End, n) && standing[n] == GOING -> standing[n] = OVER; SHOWS(0) }
    :: atomic { STEP(Consume, n) && IS_OPEN(n) && HAS_RESULT(n) ->
        HOLDS(counted_once, !(history[n] & COUNTED)); history[n] = history[n] | COUNTED;
        d_step {
            for (each : 0 .. COUNT - 1) {
                queued = queued - LEAVES(each);
                message[each] = (LEAVES(each) -> AFTER_HEARING : message[each])
            }
            is_open = false
        }
        SHOWS(VIEW) }
    od
}

SETTLES(answered == COUNT && !is_open)
