// Counts the instructions that a function runs in user mode, by single-stepping it. An instruction
// with a `rep` prefix counts once. The card is outside the guest, so none of its work is counted.
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <ucontext.h>

#include "../../tests/peers/check.h"

// A function to be counted. The compiler may neither inline it nor specialise it.
#define MEASURED static __attribute__((noipa))

// While this is false, functions run at full speed and count as nothing.
static bool metering;
static volatile long steps, last_address;
static long meter_overhead;

static void on_step(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    long address = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    steps += address != last_address;
    last_address = address;
}

MEASURED long instructions(void (*function)(void)) {
    if (!metering) {
        function();
        return 0;
    }
    steps = 0;
    // Bit 8 is the trap flag.
    __asm__ volatile("pushfq; orq $0x100, (%%rsp); popfq" ::: "memory", "cc");
    function();
    __asm__ volatile("pushfq; andq $~0x100, (%%rsp); popfq" ::: "memory", "cc");
    return steps - meter_overhead;
}

MEASURED void nothing(void) {}

MEASURED void three_thousand_and_one(void) {
    __asm__ volatile("mov $1000, %%ecx; 1: nop; dec %%ecx; jnz 1b" ::: "ecx", "cc");
}

static void start_meter(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL);
    metering = true;
    meter_overhead = instructions(nothing);
    long counted = instructions(three_thousand_and_one);
    CHECK(counted == 3001, "the meter counted %ld", counted);
    metering = false;
}

// A progress function leaves here how much it found.
static unsigned found;

// Calls a progress function until it finds nothing, and adds to `cost` all calls but that last one.
static inline bool drain(void (*progress)(void), long *cost) {
    for (bool any = false;; any = true) {
        long counted = instructions(progress);
        if (!found)
            return any;
        *cost += counted;
    }
}

// One line of the table that `cargo xtask count-peers` prints.
static inline void report(const char *row, long cost, long messages) {
    printf("row %s %.0f\n", row, (double)cost / messages);
}
