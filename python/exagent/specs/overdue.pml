/* An idempotent call, whose attempts may time out and go on running, and then a write.
 *
 * A retry can succeed while an earlier attempt still runs, and that attempt can succeed while the
 * retry is in flight. The write must wait for both, or for a person who says that it need not.
 *
 * Broken variants:
 *     NO_WAIT     ordered
 *     NEVER_HEARS live
 */

#ifndef FAULTS
#define FAULTS 3
#endif
#include "steps.h"

mtype:action = { Try, Settle, TimeOut, Finish, Hear, Waive, Succeed, Admit, End };

#define FIRST 0
#define SECOND 1
#define OVER 2

/* The journal: whose turn it is, and how many attempts it holds to be overdue. */
byte turn, overdue;
bool flying;
#define VIEW ((turn * 10 + overdue) * 10 + flying)

/* The outside world: how many of those attempts still run. */
byte running;
bool ordered = true;

#ifdef NO_WAIT
#define MAY_START true
#else
#define MAY_START (overdue == 0 && !flying)
#endif
#ifdef NEVER_HEARS
#define HAS_NEWS false
#else
#define HAS_NEWS (overdue > running)
#endif

active proctype Run() {
end:
    do
    :: atomic { STEP(Try, 0) && turn == FIRST && !flying && MAY_FAIL ->
        FAIL; flying = true; SHOWS(VIEW) }
    :: atomic { STEP(Settle, 0) && flying -> flying = false; SHOWS(VIEW) }
    :: atomic { STEP(TimeOut, 0) && flying ->
        flying = false; overdue++; running++; SHOWS(VIEW) }
    /* Only an attempt that has ended can be reported. */
    :: atomic { STEP(Hear, 0) && HAS_NEWS -> overdue--; SHOWS(VIEW) }
    :: atomic { STEP(Succeed, 0) && turn == FIRST -> turn = SECOND; SHOWS(VIEW) }
    :: atomic { STEP(Admit, 0) && turn == SECOND && MAY_START ->
        HOLDS(ordered, running == 0 && !flying); turn = OVER; SHOWS(turn) }
    :: atomic { STEP(End, 0) && turn != OVER && MAY_FAIL -> FAIL; turn = OVER; SHOWS(turn) }
    od
}

active proctype World() {
end:
    do
    :: atomic { STEP(Finish, 0) && running > 0 -> running--; SHOWS(0) }
    /* A person vouches for an attempt whose end nobody reports. */
    :: atomic { STEP(Waive, 0) && running > 0 -> running--; overdue--; SHOWS(VIEW) }
    od
}

SETTLES(turn == OVER)
