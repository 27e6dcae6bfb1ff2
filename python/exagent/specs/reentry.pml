/* A tool runs one child, which writes. The tool may be entered again, and may then ask for another.
 *
 * Nothing but a person's word that the other child is really new may lead to a second write.
 *
 * Broken variants:
 *     NO_HOLD        unrepeated
 *     FORGETS_RULING live
 */

#ifndef FAULTS
#define FAULTS 6
#endif
#include "steps.h"

mtype:action = { Enter, Open, Write, Leave, Diverge, Forget, Same, New, End };

#define IDLE 0
#define INSIDE 1
#define DIVERGED 2
#define OVER 3

/* The journal, of which only the latest child matters. */
byte tool;
bool has_child, written, ruled_same;
#define VIEW (tool * 10 + written)

/* The tool's code: whether it now asks for another child than the latest. */
bool differs;

/* The outside world, and the person. */
byte writes, allowed = 1;
bool unrepeated = true;

#ifdef NO_HOLD
#define IS_OWED false
#else
#define IS_OWED written
#endif
#ifdef FORGETS_RULING
#define WANTS_ANOTHER (!has_child || differs)
#else
#define WANTS_ANOTHER (!has_child || (differs && !ruled_same))
#endif

active proctype Tool() {
end:
    do
    :: atomic { STEP(Enter, 0) && tool == IDLE ->
        tool = INSIDE;
        if
        :: skip
        :: MAY_FAIL -> FAIL; differs = true
        fi;
        SHOWS(VIEW) }
    :: atomic { STEP(Open, 0) && tool == INSIDE && WANTS_ANOTHER && !IS_OWED ->
        has_child = true; written = false; differs = false; SHOWS(VIEW) }
    /* The run may also stop for a child that has not written, such as one that was approved. */
    :: atomic { STEP(Diverge, 0) && tool == INSIDE && WANTS_ANOTHER &&
                (IS_OWED || (has_child && MAY_FAIL && !TRACING)) ->
        if
        :: !IS_OWED -> FAIL
        :: else
        fi;
        tool = DIVERGED; SHOWS(VIEW) }
    /* The run stops or loses its owner, or the tool raises. */
    :: atomic { STEP(Leave, 0) && tool == INSIDE && MAY_FAIL -> FAIL; tool = IDLE; SHOWS(VIEW) }
    /* The tool returns, or the run fails or is cancelled. */
    :: atomic { STEP(End, 0) && tool != OVER &&
                ((tool == INSIDE && written && !WANTS_ANOTHER) || MAY_FAIL) ->
        tool = OVER; SHOWS(tool) }
    od
}

active proctype Child() {
end:
    do
    :: atomic { STEP(Write, 0) && has_child && !written && tool != OVER ->
        written = true; writes++; HOLDS(unrepeated, writes <= allowed); SHOWS(written) }
    od
}

active proctype Person() {
end:
    do
    /* The run is resumed, perhaps with new code. */
    :: atomic { STEP(Forget, 0) && tool == DIVERGED && MAY_FAIL -> FAIL; tool = IDLE; SHOWS(VIEW) }
    :: atomic { STEP(Same, 0) && tool == DIVERGED -> ruled_same = true; tool = IDLE; SHOWS(VIEW) }
    :: atomic { STEP(New, 0) && tool == DIVERGED ->
        allowed++; has_child = false; written = false; tool = IDLE; SHOWS(VIEW) }
    od
}

SETTLES(tool == OVER)
