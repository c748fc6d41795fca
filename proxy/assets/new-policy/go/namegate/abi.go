package namegate

// The contract's types, as the component model's canonical ABI lays them out in memory.

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"strings"
	"time"
	"unsafe"
)

// Everything that crosses to or from the host passes through here, and is copied out at once. The
// heap will not do: the host asks for room at times when the garbage collector must not run.
var arena struct {
	bytes [2 << 20]byte
	used  uint32
	// What was taken before init stays taken. It is the WASI adapter's.
	kept uint32
}

func init() { arena.kept = arena.used }

// A pointer is an address in the arena.
type pointer uint32

//go:nosplit
func arenaStart() pointer { return pointer(uintptr(unsafe.Pointer(&arena.bytes))) }

//go:nosplit
func reserve(size uint32) pointer {
	at := (arenaStart() + pointer(arena.used) + 15) &^ 15
	arena.used = uint32(at-arenaStart()) + size
	if arena.used > uint32(len(arena.bytes)) {
		panic("over 2 MiB would pass between the policy and the host at once")
	}
	return at
}

// The host never resizes what it was given, since both sides use UTF-8.
//
//go:wasmexport cabi_realloc
//go:nosplit
func cabiRealloc(_, _, _, size uint32) pointer { return reserve(size) }

func release() { arena.used = arena.kept }

// result empties the arena, and gives room for any one function's result.
func result() pointer {
	release()
	return reserve(32)
}

func (p pointer) memory() []byte { return arena.bytes[p-arenaStart():] }
func (p pointer) u8() uint8      { return p.memory()[0] }
func (p pointer) u16() uint16    { return binary.LittleEndian.Uint16(p.memory()) }
func (p pointer) u32() uint32    { return binary.LittleEndian.Uint32(p.memory()) }
func (p pointer) u64() uint64    { return binary.LittleEndian.Uint64(p.memory()) }

func (p pointer) setU8(value uint8)   { p.memory()[0] = value }
func (p pointer) setU16(value uint16) { binary.LittleEndian.PutUint16(p.memory(), value) }
func (p pointer) setU32(value uint32) { binary.LittleEndian.PutUint32(p.memory(), value) }

// A span is a string or a list.
type span struct {
	start  pointer
	length uint32
}

func (p pointer) span() span   { return span{pointer(p.u32()), (p + 4).u32()} }
func (p pointer) text() string { return p.span().text() }
func (s span) text() string    { return string(s.start.memory()[:s.length]) }
func (s span) bytes() []byte   { return bytes.Clone(s.start.memory()[:s.length]) }

func readList[T any](list span, size pointer, read func(pointer) T) []T {
	items := make([]T, list.length)
	for i := range items {
		items[i] = read(list.start + size*pointer(i))
	}
	return items
}

// setSpan writes a list's place and length, and gives its place.
func (p pointer) setSpan(length int, size pointer) pointer {
	start := reserve(uint32(length) * uint32(size))
	p.setU32(uint32(start))
	(p + 4).setU32(uint32(length))
	return start
}

func (p pointer) setText(text string) { copy(p.setSpan(len(text), 1).memory(), text) }

func writeList[T any](p pointer, items []T, size pointer, write func(pointer, T)) {
	start := p.setSpan(len(items), size)
	for i, item := range items {
		write(start+size*pointer(i), item)
	}
}

const recordSize = 28

func (p pointer) record() Record {
	return Record{
		Section: Section(p.u8()),
		Name:    (p + 4).text(),
		Type:    (p + 12).u16(),
		Class:   (p + 14).u16(),
		TTL:     (p + 16).u32(),
		Data:    (p + 20).span().bytes(),
	}
}

func (p pointer) setRecord(record Record) {
	p.setU8(uint8(record.Section))
	(p + 4).setText(record.Name)
	(p + 12).setU16(record.Type)
	(p + 14).setU16(record.Class)
	(p + 16).setU32(record.TTL)
	copy((p+20).setSpan(len(record.Data), 1).memory(), record.Data)
}

func readResponse(rcode uint16, records span) Response {
	return Response{rcode, readList(records, recordSize, pointer.record)}
}

func (p pointer) address() netip.Addr {
	if p.u8() == 0 {
		var octets [4]byte
		binary.BigEndian.PutUint32(octets[:], (p + 8).u32())
		return netip.AddrFrom4(octets)
	}
	var octets [16]byte
	binary.BigEndian.PutUint64(octets[:], (p + 8).u64())
	binary.BigEndian.PutUint64(octets[8:], (p + 16).u64())
	return netip.AddrFrom16(octets)
}

func flattenAddress(address netip.Addr) (tag uint32, high, low uint64) {
	if address = address.Unmap(); address.Is4() {
		octets := address.As4()
		return 0, uint64(binary.BigEndian.Uint32(octets[:])), 0
	}
	octets := address.As16()
	return 1, binary.BigEndian.Uint64(octets[:]), binary.BigEndian.Uint64(octets[8:])
}

func (p pointer) optionalText() (string, bool) {
	if p.u8() == 0 {
		return "", false
	}
	return (p + 4).text(), true
}

func (p pointer) optionalEntry() (ListEntry, bool) {
	if p.u8() == 0 {
		return ListEntry{}, false
	}
	entry := ListEntry{Listing: Listing((p + 4).u8())}
	entry.Value, _ = (p + 8).optionalText()
	if (p + 20).u8() != 0 {
		entry.Action = RPZNXDomain + RPZAction((p + 21).u8())
	}
	return entry, true
}

func milliseconds(duration time.Duration) uint32 {
	return uint32(min(max(duration.Milliseconds(), 0), 1<<32-1))
}

// The host shortens texts further, but it takes only UTF-8, and only so much from one call.
func cut(text string) string { return strings.ToValidUTF8(text[:min(len(text), 1024)], "\uFFFD") }

// A variant is a case of a verdict, or of what configure gives.
type variant struct {
	tag     uint8
	payload any
}

type refusal struct {
	rcode  uint16
	reason string
}

// give lays out an export's result. The host reads it before it next asks for room.
func (v variant) give() pointer {
	p := result()
	p.setU8(v.tag)
	switch payload := v.payload.(type) {
	case string:
		(p + 4).setText(payload)
	case []string:
		writeList(p+4, payload, 8, pointer.setText)
	case refusal:
		(p + 4).setU16(payload.rcode)
		(p + 8).setText(cut(payload.reason))
	case Response:
		(p + 4).setU16(payload.Rcode)
		writeList(p+8, payload.Records, recordSize, pointer.setRecord)
	}
	release()
	return p
}
