import asyncio
import ssl

import aiohttp
import pytest
import trustme
from aiohttp import web

from paceline_core.prometheus import (
    Prometheus,
    PrometheusError,
    QueryRefusedError,
    Sample,
    Source,
    ask_each,
    read_rows,
    read_samples,
)


async def headers_seen(folder, authority):
    """Ask a server that demands a client certificate, and answers with the request's headers."""

    async def echo(request):
        return web.json_response(
            {"data": {"result": [{"metric": dict(request.headers), "value": [0, "1"]}]}}
        )

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    runner = web.ServerRunner(web.Server(echo))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    try:
        async with aiohttp.ClientSession() as session:
            source = Source(f"https://127.0.0.1:{runner.addresses[0][1]}/", secret=folder)
            return (await Prometheus(session, source).query("up"))[0].labels
    finally:
        await runner.cleanup()


def test_credentials_come_from_the_secrets_files_as_they_are_now(tmp_path):
    authority = trustme.CA()
    with pytest.raises(PrometheusError, match="certificate"):
        asyncio.run(headers_seen(tmp_path, authority))
    client = authority.issue_cert("paceline")
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    client.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    client.private_key_pem.write_to_path(tmp_path / "tls.key")
    for name, text in {"username": "a", "password": "b\n", "tenant": "team"}.items():
        (tmp_path / name).write_text(text)
    seen = asyncio.run(headers_seen(tmp_path, authority))
    assert (seen["Authorization"], seen["X-Scope-OrgID"]) == ("Basic YTpi", "team")
    (tmp_path / "token").write_text("renewed\n")
    assert asyncio.run(headers_seen(tmp_path, authority))["Authorization"] == "Bearer renewed"


GOOD = {"metric": {"node": "a"}, "value": [1, "2"]}
ODD_ROWS = [
    {"metric": {"node": "a"}, "histogram": [1, {"count": "1"}]},
    {"value": [1, "2"]},
    {"metric": None, "value": [1, "2"]},
    {"metric": {"node": ["a"]}, "value": [1, "2"]},
    *({"metric": {}, "value": v} for v in (None, [1], [1, "x"], [1, "NaN"], [1, "1e308"])),
    None,
    "row",
]


def test_odd_rows_are_skipped_and_the_rest_is_read():
    answer = {"warnings": ["PromQL info: no counter"], "data": {"result": [*ODD_ROWS, GOOD]}}
    assert read_samples(read_rows(answer)) == [Sample({"node": "a"}, 2)]


@pytest.mark.parametrize(
    "answer",
    [
        None,
        [],
        {"data": {"result": None}},
        {"status": "error", "data": {"result": [GOOD]}},
        {"isPartial": True, "data": {"result": [GOOD]}},
        {"warnings": ["store 2 is down"], "data": {"result": [GOOD]}},
    ],
)
def test_an_answer_that_is_partial_or_no_result_counts_as_none(answer):
    with pytest.raises(PrometheusError):
        read_rows(answer)


def test_a_refused_query_loses_only_its_own_answer():
    async def ask(query):
        if query != "up":
            raise QueryRefusedError("400: unsupported")
        return [Sample({}, 1)]

    assert asyncio.run(ask_each(ask, {"a": "up", "b": "odd"})) == {"a": [Sample({}, 1)], "b": []}
    with pytest.raises(PrometheusError, match="unsupported"):
        asyncio.run(ask_each(ask, {"a": "odd", "b": "odd"}))
