/* json_split.h explains this file. */
#include "json_split.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_RANGE_DIGITS = 18, /* Any number of this length fits in an int64_t. */
    /* A value that is not found in so many slots counts as new, which costs only its parsing. So
     * hashes that collide cannot make the time quadratic. */
    MAX_PROBES = 8,
    MAX_SLOTS = 1 << 14,
    TEXT_BYTES_PER_SLOT = 16,
    MAX_GUESSED_BYTES = 256, /* This bounds what a wrong guess at a value costs. */
};

/* The part of the text that has yet to be read. */
typedef struct {
    const char *at, *end;
} Cursor;

/* The text of a value, in the parts before and after its range. Without one, `after` is empty. */
typedef struct {
    Cursor before, after;
} Value;

/* An entry in the hash table of the different values. It is free while `value.before.at` is NULL. */
typedef struct Slot {
    Value value;
    uint64_t hash;
    size_t member;
    struct Slot *next; /* The value that last came after this one, or NULL. */
} Slot;

static size_t length_of(Cursor text) { return text.end - text.at; }

static bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

static void skip_spaces(Cursor *text) {
    while (text->at < text->end && is_space(*text->at)) text->at++;
}

/* Skips spaces, and then this character if it is next. Returns whether it was. */
static bool take(Cursor *text, char wanted) {
    skip_spaces(text);
    if (text->at == text->end || *text->at != wanted) return false;
    text->at++;
    return true;
}

/* Moves from just after a string's opening quote to just after its closing one, if it has one. */
static bool finish_string(Cursor *text) {
    for (const char *quote; (quote = memchr(text->at, '"', length_of(*text)));) {
        const char *backslashes = quote;
        while (backslashes > text->at && backslashes[-1] == '\\') backslashes--;
        text->at = quote + 1;
        if ((quote - backslashes) % 2 == 0) return true;
    }
    text->at = text->end;
    return false;
}

/* Reads an integer that has no sign and no leading zero. */
static bool take_integer(Cursor *text, int64_t *number) {
    skip_spaces(text);
    const char *first = text->at;
    for (*number = 0; text->at < text->end && *text->at >= '0' && *text->at <= '9'; text->at++) {
        if (text->at - first == MAX_RANGE_DIGITS) return false;
        *number = *number * 10 + (*text->at - '0');
    }
    return text->at > first && (*first != '0' || text->at == first + 1);
}

/* Reads `: [start, end]`. If the text has any other form, nothing changes. */
static bool take_range(Cursor *text, JsonMember *member) {
    Cursor rest = *text;
    int64_t start, end;
    if (!take(&rest, ':') || !take(&rest, '[') || !take_integer(&rest, &start) ||
        !take(&rest, ',') || !take_integer(&rest, &end) || !take(&rest, ']'))
        return false;
    *text = rest;
    member->range_start = start;
    member->range_end = end;
    return true;
}

static bool ends_value(char c) { return c == ',' || c == '}' || c == ']' || is_space(c); }

/* Moves past a value. Returns false if it is empty, or if the text ends within it. */
static bool take_value(const JsonSplit *split, Cursor *text, JsonMember *member, Value *value) {
    const char *first = text->at, *range_at = NULL, *after_range = NULL;
    size_t depth = 0;
    while (text->at < text->end) {
        const char *token = text->at;
        char c = *token;
        if (!depth && ends_value(c)) break;
        text->at++;
        if (c == '{' || c == '[') depth++;
        else if (c == '}' || c == ']') depth--;
        else if (c == '"') {
            if (!finish_string(text)) return false;
            const char *key_end = text->at;
            bool is_range_key = depth == 1 && (size_t)(key_end - token) == split->range_key_bytes &&
                                !memcmp(token, split->range_key, split->range_key_bytes);
            if (is_range_key && !range_at && take_range(text, member)) {
                range_at = key_end;
                after_range = text->at;
            }
        }
    }
    value->before = (Cursor){first, range_at ? range_at : text->at};
    value->after = (Cursor){range_at ? after_range : text->at, text->at};
    return !depth && text->at > first;
}

/* Skips this text if it is next. Returns whether it was. */
static bool take_text(Cursor *text, Cursor wanted) {
    if (length_of(*text) < length_of(wanted) || memcmp(text->at, wanted.at, length_of(wanted)))
        return false;
    text->at += length_of(wanted);
    return true;
}

/* Does what `take_value` does, but more quickly, if the value is like an earlier one. Otherwise
 * this returns false, and nothing changes. */
static bool take_alike(const Value *earlier, Cursor *text, JsonMember *member) {
    Cursor rest = *text;
    JsonMember found = *member;
    bool has_range = earlier->before.end != earlier->after.at;
    if (length_of(earlier->before) + length_of(earlier->after) > MAX_GUESSED_BYTES ||
        !take_text(&rest, earlier->before) || (has_range && !take_range(&rest, &found)) ||
        !take_text(&rest, earlier->after) || rest.at == rest.end || !ends_value(*rest.at))
        return false;
    *text = rest;
    *member = found;
    return true;
}

/* Mixes text into a hash, eight bytes at a time. */
static uint64_t add_to_hash(uint64_t hash, Cursor text) {
    while (text.at < text.end) {
        uint64_t word = 0;
        size_t bytes = length_of(text) < sizeof word ? length_of(text) : sizeof word;
        memcpy(&word, text.at, bytes);
        hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
        hash ^= hash >> 32;
        text.at += bytes;
    }
    return hash;
}

static bool is_same_text(Cursor a, Cursor b) {
    return length_of(a) == length_of(b) && !memcmp(a.at, b.at, length_of(a));
}

/* Returns the slot of this value, which `member` gets if it is new, or NULL if there is no room. */
static Slot *find_alike(Slot *slots, size_t slot_count, Value value, size_t member) {
    uint64_t hash = add_to_hash(add_to_hash(0, value.before), value.after);
    for (size_t probe = 0; probe < MAX_PROBES; probe++) {
        Slot *slot = &slots[(hash + probe) % slot_count];
        if (!slot->value.before.at) *slot = (Slot){value, hash, member, NULL};
        if (slot->hash == hash && is_same_text(slot->value.before, value.before) &&
            is_same_text(slot->value.after, value.after))
            return slot;
    }
    return NULL;
}

/* Returns memory for at least `needed` bytes, or NULL if there is none. `memory` is freed then. */
static void *grow(void *memory, size_t *capacity, size_t needed) {
    if (needed <= *capacity) return memory;
    void *larger = realloc(memory, *capacity = 2 * needed);
    if (!larger) free(memory);
    return larger;
}

static int refuse(JsonSplit *split, const char *at, const char *expected) {
    split->expected = expected;
    split->at = at - split->text;
    return EINVAL;
}

/* Reads the members of an object that has some, and its closing brace. */
static int take_members(JsonSplit *split, Cursor *text, Slot *slots, size_t slot_count) {
    size_t members_capacity = 0, keys_capacity = 0;
    Slot *previous = NULL;
    do {
        if (!take(text, '"')) return refuse(split, text->at, "a name in double quotes");
        const char *key = text->at - 1;
        if (!finish_string(text)) return refuse(split, key, "a name that has an end");
        size_t key_bytes = text->at - key;
        if (!take(text, ':')) return refuse(split, text->at, "a colon");
        skip_spaces(text);

        const char *value_at = text->at;
        JsonMember member = {.range_start = -1, .range_end = -1};
        /* A model's layers repeat, so a value is mostly followed by the same one as last time. */
        Slot *slot = previous ? previous->next : NULL;
        if (!slot || !take_alike(&slot->value, text, &member)) {
            Value value;
            if (!take_value(split, text, &member, &value))
                return refuse(split, value_at, "a value that has an end");
            slot = find_alike(slots, slot_count, value, split->count);
            if (previous) previous->next = slot;
        }
        previous = slot;
        member.value_start = value_at - split->text;
        member.value_end = text->at - split->text;
        member.first_alike = slot ? slot->member : split->count;
        member.key_end = split->keys_bytes + key_bytes + 1;

        split->keys = grow(split->keys, &keys_capacity, member.key_end);
        split->members =
            grow(split->members, &members_capacity, (split->count + 1) * sizeof member);
        if (!split->keys || !split->members) return ENOMEM;
        memcpy(split->keys + split->keys_bytes, key, key_bytes);
        split->keys[member.key_end - 1] = ',';
        split->keys_bytes = member.key_end;
        split->members[split->count++] = member;
    } while (take(text, ','));
    return take(text, '}') ? 0 : refuse(split, text->at, "a comma or a closing brace");
}

int json_split(JsonSplit *split) {
    Cursor text = {split->text + split->start, split->text + split->end};
    if (!take(&text, '{')) return refuse(split, text.at, "an opening brace");
    if (!take(&text, '}')) {
        size_t slot_count = length_of(text) / TEXT_BYTES_PER_SLOT + MAX_PROBES;
        if (slot_count > MAX_SLOTS) slot_count = MAX_SLOTS;
        Slot *slots = calloc(slot_count, sizeof *slots);
        int status = slots ? take_members(split, &text, slots, slot_count) : ENOMEM;
        free(slots);
        if (status) return status;
    }
    skip_spaces(&text);
    return text.at == text.end ? 0 : refuse(split, text.at, "the end of the text");
}

size_t json_depth(const char *start, size_t bytes) {
    size_t depth = 0, deepest = 0;
    for (Cursor text = {start, start + bytes}; text.at < text.end;) {
        char c = *text.at++;
        if (c == '"') finish_string(&text);
        else if ((c == '{' || c == '[') && ++depth > deepest) deepest = depth;
        else if ((c == '}' || c == ']') && depth) depth--;
    }
    return deepest;
}
