/* A process gives signs of life, and an operator declares it dead when it has been silent.
 *
 * A sign may take any time to reach the store, and its answer any time to come back. Each clock here
 * is the age of something, and stops at the length of the lease. No trace is checked against this
 * model: `tests/simulation/stories.py` tells its story to the real code.
 *
 * Broken variants: NO_CONFIRMATION, COUNTS_FROM_THE_ANSWER.
 */

#ifndef FAULTS
#define FAULTS 9
#endif
#include "steps.h"

mtype:action = { Tick, Send, Store, Hear, Start, Declare };

#define LEASE 3
#define OLDER(age) (age < LEASE -> age + 1 : LEASE)

#define NOWHERE 0
#define SENT 1
#define ACCEPTED 2
#define REFUSED 3

byte sign, sign_age;
byte seen_age = LEASE;       /* The store's: of the last sign that it accepted. */
byte confirmed_age = LEASE;  /* The process's: of the last sign that it knows was accepted. */
bool declared, knows, started;
bool silent = true;

#ifdef NO_CONFIRMATION
#define MAY_START (!knows)
#else
#define MAY_START (confirmed_age < LEASE)
#endif
#ifdef COUNTS_FROM_THE_ANSWER
#define AGE_ON_HEARING 0
#else
#define AGE_ON_HEARING sign_age
#endif

active proctype Process() {
end:
    do
    :: atomic { STEP(Send, 0) && sign == NOWHERE && confirmed_age > 0 && !knows ->
        sign = SENT; sign_age = 0; SHOWS(0) }
    :: atomic { STEP(Store, 0) && sign == SENT ->
        sign = (declared -> REFUSED : ACCEPTED); seen_age = (declared -> seen_age : 0); SHOWS(0) }
    :: atomic { STEP(Hear, 0) && sign >= ACCEPTED ->
        knows = (sign == REFUSED); confirmed_age = (knows -> LEASE : AGE_ON_HEARING);
        sign = NOWHERE; SHOWS(0) }
    :: atomic { STEP(Start, 0) && !started && MAY_START ->
        started = true; HOLDS(silent, !declared); SHOWS(0) }
    od
}

active proctype Others() {
end:
    do
    :: atomic { STEP(Tick, 0) && MAY_FAIL ->
        FAIL; sign_age = OLDER(sign_age); seen_age = OLDER(seen_age);
        confirmed_age = OLDER(confirmed_age); SHOWS(0) }
    :: atomic { STEP(Declare, 0) && !declared && seen_age == LEASE -> declared = true; SHOWS(0) }
    od
}

SETTLES(started || knows)
