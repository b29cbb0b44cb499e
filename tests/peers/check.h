// Ends a test program with the place and the reason.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition, ...)                                              \
    do {                                                                   \
        if (__builtin_expect(!(condition), 0)) {                           \
            fflush(stdout);                                                \
            fprintf(stderr, "%s:%d: %s: ", __FILE__, __LINE__, #condition); \
            fprintf(stderr, __VA_ARGS__);                                  \
            fputc('\n', stderr);                                           \
            _exit(1);                                                      \
        }                                                                  \
    } while (0)

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

// Long enough for an emulated processor on a busy host.
enum { PATIENCE_SECONDS = 60 };

// Bytes that differ for each seed and at each offset, so that a mixed or shifted payload shows.
static inline unsigned char pattern(unsigned seed, size_t offset) {
    return seed * 31 + offset * 7 + (offset >> 8);
}

static inline void fill(unsigned char *bytes, size_t len, unsigned seed) {
    for (size_t i = 0; i < len; i++)
        bytes[i] = pattern(seed, i);
}

static inline int is_filled(const unsigned char *bytes, size_t len, unsigned seed) {
    for (size_t i = 0; i < len; i++)
        if (bytes[i] != pattern(seed, i))
            return 0;
    return 1;
}
