/* Reads the JSON that a plan uses, whose numbers are all integers. */
#include <errno.h>
#include <stdlib.h>

#include "si_private.h"

#define DEEPEST 256

typedef struct Parser {
    char* at;
    SiJson* next;
} Parser;

static bool take(Parser* parser, const char* word)
{
    parser->at += strspn(parser->at, " \t\r\n");
    bool is_there = strncmp(parser->at, word, strlen(word)) == 0;
    parser->at += is_there ? strlen(word) : 0;
    return is_there;
}

/* Only control characters are written as \u, and the rest as UTF-8. */
static bool parse_string(Parser* parser, SiJson* value)
{
    static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    char *from = parser->at, *to = from;
    value->text = to;
    for (; *from != '"'; from++) {
        const char* escape = *from == '\\' && from[1] ? strchr(escapes, from[1]) : NULL;
        if (escape) {
            *to++ = meanings[escape - escapes];
            from++;
        } else if (strncmp(from, "\\u00", 4) == 0 && strspn(from + 4, "0123456789abcdef") >= 2) {
            char digits[] = {from[4], from[5], 0};
            *to++ = (char)strtol(digits, NULL, 16);
            from += 5;
        } else if (*from && *from != '\\') {
            *to++ = *from;
        } else {
            return false;
        }
    }
    parser->at = from + 1;
    *to = 0;
    return true;
}

static bool parse_value(Parser* parser, int depth);

static bool parse_children(Parser* parser, SiJson* value, int depth)
{
    const char* end = value->kind == '{' ? "}" : "]";
    if (take(parser, end)) return true;
    do {
        const SiJson* key = parser->next;
        if (value->kind == '{' &&
            !(parse_value(parser, depth) && key->kind == '"' && take(parser, ":")))
            return false;
        if (!parse_value(parser, depth)) return false;
        value->count++;
    } while (take(parser, ","));
    return take(parser, end);
}

static bool parse_value(Parser* parser, int depth)
{
    SiJson* value = parser->next++;
    bool is_valid = true;
    memset(value, 0, sizeof *value);
    value->kind = '0';
    if (take(parser, "[") || take(parser, "{") || take(parser, "\"")) {
        value->kind = parser->at[-1];
        is_valid = value->kind == '"' ? parse_string(parser, value)
                                      : depth < DEEPEST && parse_children(parser, value, depth + 1);
    } else if (take(parser, "null")) {
        value->kind = 'n';
    } else if (take(parser, "true")) {
        value->number = 1;
    } else if (!take(parser, "false")) {
        char* start = parser->at;
        errno = 0;
        value->number = strtoll(start, &parser->at, 10);
        is_valid = parser->at != start && !errno;
    }
    value->span = (size_t)(parser->next - value);
    return is_valid;
}

bool si_parse_json(char* text, SiJson* values)
{
    Parser parser = {text, values};
    return parse_value(&parser, 0) && take(&parser, "") && !*parser.at;
}
