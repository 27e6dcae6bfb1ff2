/* One gated call, while its code is redeployed under it.
 *
 * Two processes may run different versions of the tool, and either may own the run at any step.
 * write.pml shows that only the owner commits, so here each event is one step on the journal. The
 * approver looks at a request and may decide, or edit the arguments, long afterwards. The call is
 * admitted again whenever an attempt is known not to have landed. Any version that was approved may
 * run it, until an edit or a denial.
 *
 * Broken variants:
 *     NO_DIGEST        approved
 *     ASKING_VOIDS     asked_once
 *     FORGETS_APPROVAL live
 */

#ifndef FAULTS
#define FAULTS 6
#endif
#include "steps.h"

mtype:action = { Deploy, Check, Ask, Retract, Admit, Invoke, Undo, End, Look, Approve, Edit, Deny };

/* A digest names a version of the tool and one of two sets of arguments. 0 is none. */
#define DIGEST(version, edited) ((version) * 2 + (edited))
#define CURRENT DIGEST(checked, edited)

#define WAITING 0
#define ADMITTED 1
#define OVER 2

/* The journal. `approvals` has a bit for each digest. */
byte call, checked, request, approvals, serial;
bool edited;
#define VIEW ((((call * 8 + checked) * 8 + edited) * 8 + request) * 64 + approvals)

/* The processes, and the person. */
byte version[2] = 1, cleared[2], seen_serial, seen_digest;
bool consented[6];
bool approved = true, asked_once = true;

#ifdef NO_DIGEST
#define IS_APPROVED (approvals != 0)
#else
#define IS_APPROVED (approvals >> CURRENT & 1)
#endif
#ifdef ASKING_VOIDS
#define AFTER_ASKING 0
#else
#define AFTER_ASKING approvals
#endif
#ifdef FORGETS_APPROVAL
#define AFTER_APPROVING approvals
#else
#define AFTER_APPROVING (approvals | 1 << request)
#endif

#define MAY_DECIDE (request != 0 && seen_serial == serial)

active [2] proctype Process() {
    byte p = _pid;
end:
    do
    :: atomic { STEP(Deploy, p) && MAY_FAIL ->
        FAIL; cleared[p] = 0;
        if
        :: version[p] = 1
        :: version[p] = 2
        fi; SHOWS(version[p]) }
    /* Two versions that took turns as owner for ever would keep asking, so a change is a fault. */
    :: atomic { STEP(Check, p) && call == WAITING && checked != version[p] &&
                (checked == 0 || MAY_FAIL || version[1 - p] != checked) ->
        if
        :: checked != 0 && version[1 - p] == checked -> FAIL
        :: else
        fi;
        checked = version[p]; SHOWS(VIEW) }
    :: atomic { STEP(Ask, p) && call == WAITING && checked == version[p] && !IS_APPROVED &&
                request != CURRENT ->
        HOLDS(asked_once, !consented[CURRENT]);
        request = CURRENT; approvals = AFTER_ASKING; serial++; SHOWS(VIEW) }
    :: atomic { STEP(Retract, p) && call == WAITING && checked == version[p] && IS_APPROVED &&
                request != 0 ->
        request = 0; SHOWS(VIEW) }
    :: atomic { STEP(Admit, p) && call == WAITING && checked == version[p] && IS_APPROVED &&
                request == 0 ->
        call = ADMITTED; cleared[p] = 1 + edited; SHOWS(VIEW) }
    :: atomic { STEP(Invoke, p) && cleared[p] != 0 ->
        HOLDS(approved, consented[DIGEST(version[p], cleared[p] - 1)]);
        SHOWS(DIGEST(version[p], cleared[p] - 1)); cleared[p] = 0 }
    od
}

active proctype Run() {
end:
    do
    :: atomic { STEP(Undo, 0) && call == ADMITTED && MAY_FAIL -> FAIL; call = WAITING; SHOWS(VIEW) }
    /* The call has its result, or the run is cancelled. */
    :: atomic { STEP(End, 0) && (call == ADMITTED || (call == WAITING && MAY_FAIL)) ->
        call = OVER; request = 0; SHOWS(call) }
    od
}

active proctype Approver() {
end:
    do
    :: atomic { STEP(Look, 0) && request != 0 && (seen_serial != serial || TRACING) ->
        seen_serial = serial; seen_digest = request; SHOWS(seen_digest) }
    :: atomic { STEP(Approve, 0) && MAY_DECIDE ->
        consented[seen_digest] = true; approvals = AFTER_APPROVING; request = 0;
        SHOWS(VIEW) }
    :: atomic { STEP(Edit, 0) && MAY_DECIDE && !edited ->
        consented[seen_digest + 1] = true; approvals = 2 << request; request = 0;
        edited = true; checked = 0; SHOWS(VIEW) }
    :: atomic { STEP(Deny, 0) && MAY_DECIDE -> call = OVER; request = 0; SHOWS(call) }
    od
}

SETTLES(call == OVER)
