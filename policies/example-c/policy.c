// A policy in C, with no SDK and no C library. It refuses names that are long enough to be a tunnel.
//
//   clang --target=wasm32 -O2 -nostdlib -Wl,--no-entry -o core.wasm policy.c
//   namegate policy build core.wasm
//
// Its structures are the types of wit/policy.wit, laid out by the component model's canonical ABI.

#include <stddef.h>
#include <stdint.h>

#define HOST(name) __attribute__((import_module("namegate:policy/host@1.0.0"), import_name(name)))
#define HOOK(name) __attribute__((export_name("namegate:policy/query-hook@1.0.0#" name)))
#define TEXT(literal) {literal, sizeof(literal) - 1}

enum { LONGEST_NAME = 100, REFUSED = 5 };

typedef struct {
    const char *bytes;
    size_t length;
} Text;

typedef struct {
    uint8_t is_error;
    Text error;  // On success, an empty list of pools has the same layout.
} Configured;

typedef struct {
    enum : uint8_t { PASS, POOL, REFUSE } kind;
    struct {
        uint16_t rcode;
        Text reason;
    } refusal;
} Verdict;

HOST("log") void host_log(const char *bytes, size_t length);

// The host asks for room for each call's one string, so the same room serves every call.
__attribute__((export_name("cabi_realloc"))) void *room_for(void *old, size_t old_size, size_t align, size_t size) {
    static _Alignas(8) char room[65536];
    (void)old, (void)old_size, (void)align;
    if (size > sizeof room) __builtin_trap();
    return room;
}

HOOK("configure") const Configured *configure(const char *json, size_t length) {
    static const Configured accepted, refused = {1, TEXT("it takes no settings; remove them")};
    (void)json;
    return length == sizeof "{}" - 1 ? &accepted : &refused;
}

HOOK("on-query")
const Verdict *on_query(const char *name, size_t length, uint16_t qtype, uint16_t qclass, uint16_t flags, uint8_t transport) {
    static const Verdict pass, refuse = {REFUSE, {REFUSED, TEXT("the name is too long")}};
    (void)qtype, (void)qclass, (void)flags, (void)transport;
    if (length <= LONGEST_NAME) return &pass;
    host_log(name, length);
    return &refuse;
}
