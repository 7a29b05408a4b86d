/* Cuts a read into ranges, checks that a response carries the range that was asked for, and puts
 * its bytes where they belong. No byte is placed before its response has passed every check. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "http.h"

/* Pieces */

static uint64_t piece_start(const Job *job, size_t piece) {
    return piece ? job->ends[piece - 1] : 0;
}

static uint64_t offset_at(const Job *job, size_t piece, uint64_t position) {
    return job->offsets[piece] + (position - piece_start(job, piece));
}

static size_t piece_at(const Job *job, uint64_t position) {
    size_t low = 0, high = job->piece_count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uint64_t)job->ends[middle] > position) high = middle;
        else low = middle + 1;
    }
    return low;
}

/* Returns how long the next range of the lane's first job may be. That is half of a connection's
 * share of the queue, within the limits. It is a multiple of the lower one, which leaves no short
 * remainder of a slice. */
static uint64_t next_range_bytes(const Job *first) {
    const Lane *lane = first->lane;
    uint64_t most = MIN(first->range_bytes, lane->range_bytes), least = lane->last_range_bytes;
    uint64_t shares = 2 * lane->connections, queued = 0;
    if (most <= least) return most;
    for (const Job *job = first; job; job = job->next) {
        for (size_t i = 0; i < job->span_count; i++)
            queued += job->spans[i].end - job->spans[i].start;
        if (queued / shares >= most) return most;
    }
    return MAX(queued / shares / least, 1) * least;
}

bool range_cut(Job *job, Exchange *exchange) {
    Span *span = &job->spans[job->span_count - 1];
    size_t piece = piece_at(job, span->start);
    uint64_t position = span->start, first = offset_at(job, piece, position);
    uint64_t limit = job->size < 0 ? INT64_MAX : job->size;
    if (first >= limit) {
        if (job->end_of_object < 0 || position < (uint64_t)job->end_of_object)
            job->end_of_object = position;
        job->span_count--;
        return false;
    }
    uint64_t gap = job->is_sequential ? UINT64_MAX : job->lane->gap_bytes;
    if (!job->is_sequential) limit = MIN(limit, first + next_range_bytes(job));

    exchange->piece = piece;
    uint64_t reached = first;
    for (; position < span->end; piece++) {
        uint64_t offset = offset_at(job, piece, position);
        if (offset < reached || offset - reached > gap || offset >= limit) break;
        uint64_t wanted = MIN((uint64_t)job->ends[piece], span->end) - position;
        uint64_t taken = MIN(wanted, limit - offset);
        position += taken;
        reached = offset + taken;
        if (taken < wanted) break;
    }
    exchange->span = (Span){span->start, position};
    exchange->position = exchange->counted_position = span->start;
    exchange->first = first;
    exchange->last = reached - 1;
    if ((span->start = position) == span->end) job->span_count--;
    return true;
}

/* Heads */

typedef struct {
    const char *at, *end;
} Text;

/* Returns the value of the head's first header of this name. Its `at` is NULL if there is none. */
static Text find_header(const Bytes *head, const char *name, size_t length) {
    for (const char *line = head->data; (line = strchr(line, '\n'));) {
        if (strncasecmp(++line, name, length) || line[length] != ':') continue;
        const char *at = line + length + 1;
        at += strspn(at, " \t");
        const char *end = at + strcspn(at, "\r\n");
        while (end > at && (end[-1] == ' ' || end[-1] == '\t')) end--;
        return (Text){at, end};
    }
    return (Text){0};
}

#define HEADER(head, name) find_header(head, name, strlen(name))

static bool take_word(Text *text, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(text->end - text->at) < length || strncasecmp(text->at, word, length))
        return false;
    text->at += length;
    return true;
}

static bool take_number(Text *text, uint64_t *number) {
    const char *start = text->at;
    for (*number = 0; text->at < text->end && *text->at >= '0' && *text->at <= '9'; text->at++) {
        if (*number >= INT64_MAX / 10) return false;
        *number = *number * 10 + (*text->at - '0');
    }
    return text->at > start;
}

static bool is_number(Text text, uint64_t *number) {
    return text.at && take_number(&text, number) && text.at == text.end;
}

static bool parse_content_range(Text text, uint64_t *first, uint64_t *last, uint64_t *size) {
    return text.at && take_word(&text, "bytes ") && take_number(&text, first) &&
           take_word(&text, "-") && take_number(&text, last) && take_word(&text, "/") &&
           is_number(text, size) && *first <= *last && *last < *size;
}

static bool make_fingerprint(const Bytes *head, const char *names, Bytes *fingerprint) {
    bool ok = bytes_append(fingerprint, "", 0);
    for (const char *end; ok && (end = strchr(names, '\n')); names = end + 1) {
        Text value = find_header(head, names, end - names);
        ok = (!value.at || bytes_append(fingerprint, value.at, value.end - value.at)) &&
             bytes_append(fingerprint, "\n", 1);
    }
    return ok;
}

Refusal range_check(Exchange *exchange, int http_status, uint64_t latency_ns) {
    const Bytes *head = &exchange->outcome.head;
    Text content_length = HEADER(head, "content-length");
    uint64_t first = 0, last, size, length;
    if (http_status == 206) {
        if (!parse_content_range(HEADER(head, "content-range"), &first, &last, &size) ||
            first != exchange->first || last > exchange->last ||
            (content_length.at &&
             !(is_number(content_length, &length) && length == last - first + 1)))
            return OTHER_RANGE;
        length = last - first + 1;
    } else if (http_status == 200 && exchange->job->is_sequential) {
        if (!is_number(content_length, &size)) return OTHER_RANGE;
        length = size;
    } else {
        return OTHER_STATUS;
    }
    exchange->offset = exchange->counted_offset = first;
    exchange->end_offset = first + length;

    Bytes fingerprint = {0};
    Refusal refusal = OTHER_VERSION;
    if (make_fingerprint(head, exchange->job->fingerprint_names, &fingerprint))
        refusal = lane_accept(exchange, &fingerprint, size, latency_ns);
    else exchange->status = ENOMEM;
    free(fingerprint.data);
    return refusal;
}

/* Bodies */

bool range_receive(Exchange *exchange, const char *data, size_t bytes) {
    const Job *job = exchange->job;
    if (bytes > exchange->end_offset - exchange->offset) {
        /* The body is not what its head describes, so none of it counts. */
        exchange->outcome.refusal = OTHER_RANGE;
        exchange->position = exchange->span.start;
        return false;
    }
    uint64_t start = exchange->offset, end = exchange->offset += bytes;
    while (exchange->position < exchange->span.end) {
        size_t piece = exchange->piece;
        uint64_t position = exchange->position, offset = offset_at(job, piece, position);
        if (offset >= end) return true;
        size_t count = MIN(MIN((uint64_t)job->ends[piece], exchange->span.end) - position,
                           end - offset);
        uint64_t address = job->addresses[piece] + (position - piece_start(job, piece));
        const char *source = data + (offset - start);
        if (!job->staging) {
            memcpy((char *)address, source, count);
        } else {
            int status = staged_append(exchange, address, source, count);
            if (status) exchange->status = status;
            if (exchange->status) return false;
        }
        if ((exchange->position += count) == (uint64_t)job->ends[piece]) exchange->piece++;
    }
    /* If more is to come, that is the rest of a whole object, which nobody wants. */
    return end == exchange->end_offset;
}
