/* Keeps writers off each other's sectors, among all of the process's contexts. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t start, end;
} Span;

typedef struct Hold {
    struct Hold *next;
    uint64_t drive;
    Span *spans;
    size_t count;
} Hold;

/* Waits for every earlier hold that overlaps it. It sorts the spans. */
void hold_take(Hold *);
void hold_release(Hold *);
