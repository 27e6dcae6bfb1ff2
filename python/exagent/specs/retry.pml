/* A write beside another branch that may fail the run, and the retries of that run.
 *
 * A failure closes the write wherever it stands: not begun, unknown or done. News of it may come
 * while the run is failed. write.pml shows when an attempt may be taken not to have landed, so here
 * that is assumed. A cancel, or a conversation that goes on, seals a run that has failed.
 *
 * Broken variants:
 *     FORGETS_DOUBT          at_most_once
 *     FORGETS_NEWS           at_most_once
 *     IGNORES_SEAL           final
 *     LEARNS_ONLY_WHILE_OPEN live
 */

#ifndef FAULTS
#define FAULTS 6
#endif
#include "steps.h"

mtype:action = { Admit, Land, Record, Learn, Succeed, Fail, Cancel, Seal, Retry };

#define DUE 0
#define FLYING 1
#define UNKNOWN 2
#define DONE 3

#define OPEN 0
#define FAILED 1
#define OVER 2

/* The journal. `closed_as` is where the write stood when the run last failed. */
byte status, write, closed_as;
bool sealed;
#define VIEW ((status * 10 + sealed) * 10 + write)

/* The outside world. */
bool may_land;
byte landed;
bool at_most_once = true, final = true;

#if defined(FORGETS_DOUBT)
#define REOPENED (write == UNKNOWN -> DUE : write)
#elif defined(FORGETS_NEWS)
#define REOPENED (closed_as == UNKNOWN && write != UNKNOWN -> DUE : write)
#else
#define REOPENED write
#endif
#ifdef IGNORES_SEAL
#define MAY_RETRY (status == FAILED)
#else
#define MAY_RETRY (status == FAILED && !sealed)
#endif
#ifdef LEARNS_ONLY_WHILE_OPEN
#define MAY_LEARN (status == OPEN)
#else
#define MAY_LEARN true
#endif

inline find_out() {
    if
    :: landed > 0 -> write = DONE
    :: landed == 0 && (write == UNKNOWN || MAY_FAIL) ->
        if
        :: write == FLYING -> FAIL
        :: else
        fi;
        write = DUE; may_land = false
    :: write == FLYING && MAY_FAIL -> FAIL; write = UNKNOWN
    fi
}

active proctype Owner() {
end:
    do
    :: atomic { STEP(Admit, 0) && status == OPEN && write == DUE ->
        HOLDS(final, !sealed); write = FLYING; may_land = true; SHOWS(VIEW) }
    :: atomic { STEP(Land, 0) && may_land ->
        may_land = false; landed++; HOLDS(at_most_once, landed == 1); SHOWS(0) }
    :: atomic { STEP(Record, 0) && write == FLYING && (landed > 0 || MAY_FAIL) -> find_out(); SHOWS(VIEW) }
    :: atomic { STEP(Learn, 0) && MAY_LEARN && write == UNKNOWN -> find_out(); SHOWS(VIEW) }
    :: atomic { STEP(Succeed, 0) && status == OPEN && write == DONE -> status = OVER; SHOWS(VIEW) }
    :: atomic { STEP(Fail, 0) && status == OPEN && write != FLYING && MAY_FAIL ->
        FAIL; status = FAILED; closed_as = write; SHOWS(VIEW) }
    od
}

active proctype Operator() {
end:
    do
    :: atomic { STEP(Cancel, 0) && status == OPEN && write != FLYING && MAY_FAIL -> status = OVER; SHOWS(VIEW) }
    :: atomic { STEP(Seal, 0) && status == FAILED && !sealed -> sealed = true; SHOWS(VIEW) }
    :: atomic { STEP(Retry, 0) && MAY_RETRY -> status = OPEN; write = REOPENED; closed_as = DUE; SHOWS(VIEW) }
    od
}

SETTLES((status == OVER || sealed) && write != UNKNOWN)
