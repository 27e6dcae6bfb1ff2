/* One write, with its approval, its budget and its reconciler's `settle`, on a clock.
 *
 * The three meet when an attempt is unknown. Once it is found not to have landed, the next needs an
 * approval of the call as it is by then, and room in a budget that has kept the first one charged.
 * write.pml shows that only the owner commits, so here each event is one step on the journal.
 *
 * A write may be in transit for `settle` after its function has ended. That is assumed of the
 * network; the owner's wait is not. A digest is a number for one version of the tool with one set of
 * arguments. The budget counts attempts that write. In a trace, time is in milliseconds.
 *
 * Broken variants:
 *     SHORT_SETTLE             at_most_once
 *     SETTLES_FROM_THE_TIMEOUT at_most_once
 *     APPROVED_ONCE            approved
 *     REFUNDS_A_DOUBT          ceiling
 *     ADMITTED_ONCE            ceiling
 *     FORGETS_APPROVAL         live
 */

#ifndef FAULTS
#define FAULTS 5
#endif
#include "steps.h"

mtype:action = {
    Begin, Check, Gate, Ask, Retract, Approve, Edit, Deny, Answer, Limit, Spend, Halt,
    Admit, Confirm, Undo, Doubt, NoteEnd, Consult, Absent, Resolve,
    Start, Land, Send, Raise, Decline, Crash, Find, Arrive, Vanish, Tick
};

#define DIGESTS SCALED(2, 30)
#define MOST 100000
#define HAS(set, digest) (set >> digest & 1)

#define WAITING 0
#define FLYING 1
#define UNKNOWN 2
#define DONE 3

/* The journal. `charged` is this call's part of what the budget has `taken`. */
byte call, current, request;
int settle = -1, approvals, limit = 1, taken, charged, doubt_age;
bool gated, halted, ended, trusted;
#define VIEW (taken * 10 + call)

/* The outside world. `age` is the time since the latest attempt has ended. */
#define NONE 0
#define CLEARED 1
#define WORKING 2
#define OVER 3
#define DECLINED 4

byte attempt, admitted, landed;
int age, consented, starts, room;
bool in_transit, needs_consent, found_nothing;
hidden int amount;
bool at_most_once = true, approved = true, ceiling = true;

#if defined(SHORT_SETTLE)
#define HAS_SETTLED (ended && age >= settle)
#elif defined(SETTLES_FROM_THE_TIMEOUT)
#define HAS_SETTLED (ended && doubt_age > settle)
#else
#define HAS_SETTLED (ended && age > settle)
#endif
#ifdef APPROVED_ONCE
#define IS_ALLOWED (!gated || HAS(approvals, current) || starts > 0)
#else
#define IS_ALLOWED (!gated || HAS(approvals, current))
#endif
#ifdef ADMITTED_ONCE
#define FITS (taken < limit || starts > 0)
#else
#define FITS (taken < limit)
#endif
#ifdef REFUNDS_A_DOUBT
#define REFUND 1
#else
#define REFUND 0
#endif
#ifdef FORGETS_APPROVAL
#define APPROVED approvals
#else
#define APPROVED (approvals | 1 << request)
#endif

#define IS_OPEN (settle >= 0 && call != DONE)
#define IS_DUE (IS_OPEN && call == WAITING && !halted)
#define IS_OUT (call == FLYING || call == UNKNOWN)
#define OLDER(time) (time + amount > settle -> settle + 1 : time + amount)

inline charge(more) { taken = taken + more; charged = charged + more }
inline forget_attempt() { call = WAITING; attempt = NONE; ended = false; trusted = false }
inline end_attempt() { attempt = OVER; age = 0 }
inline land() { landed++; HOLDS(at_most_once, landed == 1) }

active proctype Owner() {
end:
    do
    :: atomic { STEP_WITH(Begin, 0, MOST * 10000) && settle < 0 -> ARGUMENT(settle, 2, 2); SHOWS(0) }
    /* A deploy, or an edit, has the call validated again. */
    :: atomic { STEP_WITH(Check, 1, DIGESTS) && IS_OPEN && call != FLYING && (current == 0 || MAY_FAIL) ->
        if
        :: current != 0 -> FAIL
        :: else
        fi;
        ARGUMENT(current, 1, DIGESTS); SHOWS(0) }
    :: atomic { STEP(Gate, 0) && IS_OPEN && !gated && MAY_FAIL -> gated = true; SHOWS(0) }
    /* A call that may repeat another is asked about though it is approved. See repeat.pml. */
    :: atomic { STEP(Ask, 0) && IS_DUE && current != 0 && gated && ((!IS_ALLOWED && request != current) || TRACING) ->
        request = current; SHOWS(request) }
    :: atomic { STEP(Retract, 0) && request != 0 && (IS_ALLOWED || halted || TRACING) -> request = 0; SHOWS(0) }
    :: atomic { STEP(Admit, 0) && IS_DUE && current != 0 && request == 0 && IS_ALLOWED && FITS ->
        room = limit - (taken - charged); needs_consent = gated; admitted = current;
        call = FLYING; attempt = CLEARED; charge(1); SHOWS(VIEW) }
    :: atomic { STEP(Confirm, 0) && IS_OUT && landed > 0 -> call = DONE; SHOWS(VIEW) }
    /* The attempt was never started, or its tool says that it has changed nothing. */
    :: atomic { STEP(Undo, 0) && IS_OUT && (attempt == DECLINED || (attempt == CLEARED && MAY_FAIL)) ->
        if
        :: attempt == DECLINED
        :: attempt == CLEARED -> FAIL
        :: attempt == CLEARED && call == FLYING -> FAIL; charge(-1)
        fi;
        forget_attempt(); SHOWS(VIEW) }
    :: atomic { STEP(Doubt, 0) && call == FLYING && (attempt == OVER || MAY_FAIL) ->
        call = UNKNOWN; doubt_age = 0; SHOWS(VIEW) }
    :: atomic { STEP(NoteEnd, 0) && call == UNKNOWN && !ended && attempt >= OVER -> ended = true; SHOWS(VIEW) }
    /* The reconciler may be asked at any time. This is the asking whose NOT_DONE will count. */
    :: atomic { STEP(Consult, 0) && call == UNKNOWN && !halted && HAS_SETTLED && (!trusted || TRACING) ->
        trusted = true; found_nothing = false; SHOWS(VIEW) }
    :: atomic { STEP(Absent, 0) && call == UNKNOWN && trusted && found_nothing ->
        forget_attempt(); charge(-REFUND); SHOWS(VIEW) }
    od
}

/* The person is truthful. write.pml shows what comes of acting long after looking. */
active proctype Operator() {
end:
    do
    :: atomic { STEP(Approve, 0) && request != 0 ->
        consented = consented | 1 << request; approvals = APPROVED; SHOWS(request); request = 0 }
    :: atomic { STEP_WITH(Edit, 1, DIGESTS) && request != 0 && MAY_FAIL ->
        FAIL; ARGUMENT(amount, 1, DIGESTS); consented = consented | 1 << amount;
        approvals = 1 << amount; request = 0; current = 0; SHOWS(0) }
    :: atomic { STEP(Deny, 0) && request != 0 && MAY_FAIL ->
        FAIL; approvals = 0; consented = 0; request = 0; SHOWS(0) }
    :: atomic { STEP(Answer, 0) && call == WAITING && starts > 0 && MAY_FAIL -> call = DONE; SHOWS(VIEW) }
    :: atomic { STEP(Resolve, 0) && call == UNKNOWN && ended && landed == 0 && !in_transit && MAY_FAIL ->
        forget_attempt(); SHOWS(VIEW) }
    :: atomic { STEP_WITH(Limit, 0, MOST) && IS_OPEN && (MAY_FAIL || (IS_DUE && !FITS)) ->
        if
        :: MAY_FAIL -> FAIL; ARGUMENT(limit, 1, 2)
        :: !TRACING && IS_DUE && !FITS -> limit = taken + 1
        fi; SHOWS(0) }
    :: atomic { STEP(Halt, 0) && IS_OPEN && !halted && MAY_FAIL -> FAIL; halted = true; SHOWS(0) }
    /* Other calls take from the same budget, and give back. The argument is the new total. */
    :: atomic { STEP_WITH(Spend, charged, MOST) && IS_OPEN && MAY_FAIL ->
        FAIL; ARGUMENT(taken, charged, charged + 1); SHOWS(0) }
    od
}

active proctype World() {
end:
    do
    :: atomic { STEP(Start, 0) && attempt == CLEARED ->
        attempt = WORKING; starts++;
        HOLDS(approved, !needs_consent || HAS(consented, admitted));
        HOLDS(ceiling, starts <= room); SHOWS(admitted) }
    :: atomic { STEP(Land, 0) && attempt == WORKING -> end_attempt(); land(); SHOWS(0) }
    :: atomic { STEP(Send, 0) && attempt == WORKING && MAY_FAIL -> FAIL; end_attempt(); in_transit = true; SHOWS(0) }
    :: atomic { STEP(Raise, 0) && attempt == WORKING && MAY_FAIL -> FAIL; end_attempt(); SHOWS(0) }
    :: atomic { STEP(Decline, 0) && attempt == WORKING && MAY_FAIL -> FAIL; attempt = DECLINED; age = 0; SHOWS(0) }
    :: atomic { STEP(Crash, 0) && (attempt == CLEARED || attempt == WORKING) && MAY_FAIL ->
        FAIL; end_attempt(); SHOWS(0) }
    :: atomic { STEP(Find, 0) && call == UNKNOWN && ((trusted && landed == 0 && !found_nothing) || TRACING) ->
        found_nothing = (landed == 0); SHOWS(landed) }
    :: atomic { STEP(Arrive, 0) && in_transit -> in_transit = false; land(); SHOWS(0) }
    :: atomic { STEP(Vanish, 0) && in_transit -> in_transit = false; SHOWS(0) }
    :: atomic { STEP_WITH(Tick, 1, (in_transit -> settle - age : MOST * 10000)) &&
                (TRACING || (call == UNKNOWN && (doubt_age <= settle || (attempt >= OVER && age <= settle)))) ->
        ARGUMENT(amount, 1, 1); age = OLDER(age); doubt_age = OLDER(doubt_age); SHOWS(0) }
    od
}

SETTLES(call == DONE || halted)
