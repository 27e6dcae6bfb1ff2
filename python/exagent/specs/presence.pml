/* A process gives signs of life, and an operator declares it dead when it has been silent.
 *
 * A sign may take any time to reach the store, and its answer any time to come back. Each clock here
 * is the age of something, and stops at the length of the lease. In a trace, time is in
 * milliseconds, and the lease is the default one.
 *
 * Broken variants:
 *     NO_CONFIRMATION        silent
 *     COUNTS_FROM_THE_ANSWER silent
 *     ONE_SIGN_ONLY          live
 */

#ifndef FAULTS
#define FAULTS 9
#endif
#include "steps.h"

mtype:action = { Tick, Send, Store, Hear, Start, Declare };

#define LEASE SCALED(3, 30000)
#define OLDER(age) (age + amount < LEASE -> age + amount : LEASE)

#define NOWHERE 0
#define SENT 1
#define ACCEPTED 2
#define REFUSED 3

byte sign;
int sign_age;
int seen_age = LEASE;       /* The store's: of the last sign that it accepted. */
int confirmed_age = LEASE;  /* The process's: of the last sign that it knows was accepted. */
bool declared, knows, started, has_sent;
hidden int amount;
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
#ifdef ONE_SIGN_ONLY
#define MAY_SEND !has_sent
#else
#define MAY_SEND ((confirmed_age > 0 || TRACING) && !knows)
#endif

active proctype Process() {
end:
    do
    :: atomic { STEP(Send, 0) && sign == NOWHERE && MAY_SEND ->
        sign = SENT; has_sent = true; sign_age = 0; SHOWS(0) }
    :: atomic { STEP(Store, 0) && sign == SENT ->
        sign = (declared -> REFUSED : ACCEPTED); seen_age = (declared -> seen_age : 0); SHOWS(declared) }
    :: atomic { STEP(Hear, 0) && sign >= ACCEPTED ->
        knows = (sign == REFUSED); confirmed_age = (knows -> LEASE : AGE_ON_HEARING);
        sign = NOWHERE; SHOWS(0) }
    :: atomic { STEP(Start, 0) && (!started || TRACING) && MAY_START ->
        started = true; HOLDS(silent, !declared); SHOWS(0) }
    od
}

active proctype Others() {
end:
    do
    :: atomic { STEP_WITH(Tick, 1, 1000000000) && MAY_FAIL ->
        FAIL; ARGUMENT(amount, 1, 1); sign_age = OLDER(sign_age); seen_age = OLDER(seen_age);
        confirmed_age = OLDER(confirmed_age); SHOWS(0) }
    :: atomic { STEP(Declare, 0) && !declared && seen_age == LEASE -> declared = true; SHOWS(0) }
    od
}

SETTLES(started || knows)
