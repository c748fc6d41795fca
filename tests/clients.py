"""Looks names up with c-ares, or over DoQ with aioquic.

    clients.py c-ares|doq SERVER [--port PORT] NAME...

An address in place of a name asks for its PTR. Each name gets one line: the name, and then the
addresses or PTR targets of its answer, or else the error.
"""

import argparse
import asyncio
import ipaddress
import queue
import ssl

import dns.message
import dns.rcode
import pycares
from aioquic.asyncio.client import connect
from aioquic.asyncio.protocol import QuicConnectionProtocol
from aioquic.quic.configuration import QuicConfiguration
from dns.rdatatype import RdataType

TIMEOUT_SECONDS = 8.0
# DoQ queries leave in packets of their own, so that the server acknowledges each.
DOQ_GAP_SECONDS = 0.005
# They wait for the server's MTU probes to end, since answering those acknowledges all else too.
DOQ_SETTLE_SECONDS = 0.5


def question(name: str) -> tuple[str, RdataType]:
    try:
        return ipaddress.ip_address(name).reverse_pointer, RdataType.PTR
    except ValueError:
        return name, RdataType.A


def query_c_ares(channel: pycares.Channel, name: str) -> str:
    results: queue.Queue[tuple[pycares.DNSResult, int | None]] = queue.Queue()
    qname, qtype = question(name)
    channel.query(qname, qtype, callback=lambda result, error: results.put((result, error)))
    result, error = results.get()
    if error is not None:
        return str(pycares.errno.errorcode[error])
    values = []
    for record in result.answer:
        if isinstance(record.data, pycares.ARecordData):
            values.append(record.data.addr)
        elif isinstance(record.data, pycares.PTRRecordData):
            values.append(record.data.dname)
    return " ".join(values)


def resolve_with_c_ares(server: str, port: int, names: list[str]) -> list[str]:
    """One channel asks for all the names in turn, so it remembers the server's cookie."""
    channel = pycares.Channel(
        servers=[server], udp_port=port, tcp_port=port, timeout=TIMEOUT_SECONDS, tries=1
    )
    try:
        return [query_c_ares(channel, name) for name in names]
    finally:
        channel.close()


async def query_doq(connection: QuicConnectionProtocol, name: str) -> str:
    qname, qtype = question(name)
    query = dns.message.make_query(qname, qtype, use_edns=0, id=0)
    reader, writer = await connection.create_stream()
    writer.write(query.to_wire(prepend_length=True))
    writer.write_eof()
    try:
        frame = await asyncio.wait_for(reader.read(), TIMEOUT_SECONDS)
    except TimeoutError:
        return "timeout"
    reply = dns.message.from_wire(frame[2:])
    assert isinstance(reply, dns.message.QueryMessage)
    if reply.rcode() != dns.rcode.NOERROR:
        return dns.rcode.to_text(reply.rcode())
    records = reply.resolve_chaining().answer
    if records is None:
        return "NODATA"
    return " ".join(record.to_text().removesuffix(".") for record in records)


async def resolve_with_doq(server: str, port: int, names: list[str]) -> list[str]:
    """All the queries share one connection, and none waits for an earlier one's reply."""
    configuration = QuicConfiguration(alpn_protocols=["doq"], verify_mode=ssl.CERT_NONE)
    async with connect(server, port, configuration=configuration) as connection:
        await asyncio.sleep(DOQ_SETTLE_SECONDS)
        queries = []
        for name in names:
            queries.append(asyncio.create_task(query_doq(connection, name)))
            await asyncio.sleep(DOQ_GAP_SECONDS)
        return await asyncio.gather(*queries)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("client", choices=["c-ares", "doq"])
    parser.add_argument("server")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    if options.client == "doq":
        results = asyncio.run(resolve_with_doq(options.server, options.port or 853, options.names))
    else:
        results = resolve_with_c_ares(options.server, options.port or 53, options.names)
    for name, result in zip(options.names, results, strict=True):
        print(name, result)


if __name__ == "__main__":
    main()
