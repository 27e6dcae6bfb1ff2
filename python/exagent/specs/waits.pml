/* A workflow races a wait for a signal against a sleep, gives up the loser, and then waits for
 * another signal of the same name. It may be suspended, or lose its owner, at any point. Two signals
 * are sent, each perhaps more than once.
 *
 * No signal counts twice or goes unread, the sleep does not end early, the race goes to whichever
 * was over first, every entry sees the same winner, and a worker always learns of a wait's end.
 *
 * Broken variants:
 *     NO_IDS        delivered_once
 *     NO_PUT_BACK   kept
 *     EARLY_ALARM   not_early
 *     IN_NODE_ORDER earliest_wins
 *     BY_POSITION   same_winner
 *     NO_WAKING     live
 *     PARKS_UNTOLD  live
 */

#ifndef FAULTS
#define FAULTS 6
#endif
#include "steps.h"

mtype:action = {
    Send, Pass, Claim, Leave, Stop, Enter, Race, Take, Ring, Tell, GiveUp, Await, TakeNext, End
};

/* The run. */
#define READY 0
#define RUNNING 1
#define WAITING 2
#define OVER 3

/* A wait. */
#define OPEN 1
#define ENDED 2
#define CANCELLED 3

/* The winner. */
#define SIGNAL 1
#define SLEEP 2

/* The journal. `racer` and `next` are the two waits for a signal. */
byte status, racer, sleep, next;
byte first;         /* Which of the two in the race has ended first. */
bool inside;        /* The workflow has an attempt. */
bool parked;        /* It was suspended with nothing to do, and no wait has ended since. */
bool known[2];      /* The ids of the signals. */
bool is_early[3];   /* For each signal that has come: whether that was before the sleep was over. */
byte count, oldest; /* How many have come, and the first of those that no wait has taken. */
#define VIEW (status * 10000 + racer * 1000 + sleep * 100 + next * 10 + count - oldest)

/* The workflow's memory, the clock, and what every entry so far has seen. */
byte told, seen;
bool is_due;
bool delivered_once = true, kept = true, not_early = true, earliest_wins = true, same_winner = true;

#define HAS_SIGNAL (oldest < count)
#define CAN_TAKE (HAS_SIGNAL && (racer == OPEN || next == OPEN))
#define CAN_RING (sleep == OPEN && is_due)
#define SIGNAL_IS_AHEAD (racer == OPEN && HAS_SIGNAL && is_early[oldest])
#define SLEEP_IS_AHEAD (CAN_RING && !SIGNAL_IS_AHEAD)
#define LOSER_IS_OWED (told == SIGNAL && sleep == OPEN || told == SLEEP && racer < CANCELLED)

#ifdef NO_IDS
#define IS_NEW(id) (count < 3)
#else
#define IS_NEW(id) (!known[id])
#endif
#ifdef NO_WAKING
#define WAKES false
#else
#define WAKES CAN_TAKE
#endif
#ifdef PARKS_UNTOLD
#define IS_IDLE (racer && next != ENDED)
#else
#define IS_IDLE (racer && !first || told && next == OPEN)
#endif

/* The argument is the signal's id, plus 2 if it comes before the sleep is over. */
active proctype Sender() {
    byte sent;
end:
    do
    :: atomic { STEP_WITH(Send, 0, 3) && status != OVER && (!known[0] || !known[1] || MAY_FAIL) ->
        ARGUMENT(sent, 0, 1);
        if
        :: !TRACING && known[sent] && !MAY_FAIL -> sent = 1 - sent
        :: !TRACING && known[sent] && MAY_FAIL -> FAIL
        :: else
        fi;
        if
        :: IS_NEW(sent % 2) ->
            is_early[count] = SCALED(!is_due, sent >= 2); known[sent % 2] = true; count++
        :: else
        fi;
        HOLDS(delivered_once, count == known[0] + known[1]);
        if
        :: status == WAITING && WAKES -> status = READY
        :: else
        fi;
        sent = 0; SHOWS(VIEW) }
    od
}

active proctype Clock() {
end:
    do
    :: atomic { STEP(Pass, 0) && sleep && !is_due -> is_due = true; SHOWS(0) }
    od
}

active proctype Owner() {
end:
    do
    /* A worker takes a run that is ready or whose alarm is due. Anybody may resume any other. */
    :: atomic { STEP(Claim, 0) && (status == READY || status == WAITING && (CAN_RING || MAY_FAIL)) ->
        if
        :: status == WAITING && !CAN_RING -> FAIL
        :: else
        fi;
        status = RUNNING; SHOWS(VIEW) }
    :: atomic { STEP(Leave, 0) && status == RUNNING && MAY_FAIL ->
        FAIL; status = READY; inside = false; told = 0; SHOWS(VIEW) }
    :: atomic { STEP(Stop, 0) && status == RUNNING && !CAN_TAKE && (!CAN_RING || TRACING) &&
                (inside && IS_IDLE || !inside && parked) ->
        status = WAITING; inside = false; parked = true; told = 0; SHOWS(VIEW) }
    :: atomic { STEP(Enter, 0) && status == RUNNING && !inside && !parked ->
        inside = true; SHOWS(VIEW) }
#ifdef IN_NODE_ORDER
    :: atomic { STEP(Take, 0) && status == RUNNING && racer == OPEN && HAS_SIGNAL ->
#else
    :: atomic { STEP(Take, 0) && status == RUNNING && racer == OPEN && HAS_SIGNAL && !SLEEP_IS_AHEAD ->
#endif
        HOLDS(earliest_wins, first || is_early[oldest]);
        racer = ENDED; oldest++; parked = false; first = (first -> first : SIGNAL); SHOWS(VIEW) }
#ifdef EARLY_ALARM
    :: atomic { STEP(Ring, 0) && status == RUNNING && sleep == OPEN && !SIGNAL_IS_AHEAD ->
#else
    :: atomic { STEP(Ring, 0) && status == RUNNING && SLEEP_IS_AHEAD ->
#endif
        HOLDS(not_early, is_due);
        sleep = ENDED; parked = false; first = (first -> first : SLEEP); SHOWS(VIEW) }
    :: atomic { STEP(TakeNext, 0) && status == RUNNING && next == OPEN && HAS_SIGNAL ->
        HOLDS(kept, oldest == (seen == SIGNAL));
        next = ENDED; oldest++; parked = false; SHOWS(VIEW) }
    od
}

active proctype Workflow() {
end:
    do
    :: atomic { STEP(Race, 0) && inside && !racer -> racer = OPEN; sleep = OPEN; SHOWS(VIEW) }
    :: atomic { STEP(Tell, 0) && inside && first && !told ->
#ifdef BY_POSITION
        told = (racer == ENDED -> SIGNAL : SLEEP);
#else
        told = first;
#endif
        HOLDS(same_winner, !seen || seen == told); seen = told; SHOWS(told) }
    :: atomic { STEP(GiveUp, 0) && inside && LOSER_IS_OWED ->
        if
        :: told == SIGNAL -> sleep = CANCELLED
#ifdef NO_PUT_BACK
        :: else -> racer = CANCELLED
#else
        :: else -> oldest = oldest - (racer == ENDED); racer = CANCELLED
#endif
        fi;
        SHOWS(VIEW) }
    :: atomic { STEP(Await, 0) && inside && told && !LOSER_IS_OWED && !next ->
        next = OPEN; SHOWS(VIEW) }
    /* The workflow returns, or the run is cancelled. */
    :: atomic { STEP(End, 0) && status != OVER && (inside && told && next == ENDED || MAY_FAIL) ->
        status = OVER; inside = false; SHOWS(status) }
    od
}

SETTLES(status == OVER)
