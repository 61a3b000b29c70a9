"""The collector, against a mock of the service on loopback. Every article here is invented."""

import json
import threading
from datetime import date, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

nyt_articles = pytest.importorskip("scripts.nyt_articles")  # it needs httpx

KEY = "mock-key-123"


def documents(count, per_day=10):
    return [
        {
            "_id": f"id{index}",
            "web_url": f"https://example.invalid/{index}",
            "pub_date": f"{date(2024, 1, 1) + timedelta(index // per_day)}T09:00:00+0000",
            "section_name": "Books",
            "headline": {"main": f"Café\u2028number {index}"},
            "abstract": "",
            "snippet": None,
        }
        for index in range(count)
    ]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock, asked = self.server, dict(parse_qsl(urlsplit(self.path).query))
        fault = mock.faults.get(len(mock.requests))
        mock.requests.append(asked)
        if fault == "hang up":
            return
        first, last = (str(date.fromisoformat(asked[name])) for name in ("begin_date", "end_date"))
        found = [item for item in mock.documents if first <= item["pub_date"][:10] <= last]
        page = int(asked["page"])
        body = {"response": {"docs": found[10 * page : 10 * page + 10] or None, mock.node: {"hits": len(found)}}}
        if fault in ("empty", "short", "forgotten"):
            body["response"]["docs"] = body["response"]["docs"][: 3 * (fault == "short")]
            body["response"][mock.node]["hits"] *= fault != "forgotten"
            fault = None
        status = fault or (401 if asked["api-key"] != KEY else 400 if page > 99 else None)
        self.send_response(status or 200, self.path)
        self.send_header("Location", "/moved" + self.path)
        self.end_headers()
        self.wfile.write(json.dumps({"fault": self.path} if status else body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(tmp_path, monkeypatch, capsys):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    thread = threading.Thread(target=server.serve_forever, args=[0.005])
    thread.start()
    server.documents, server.node, server.faults, server.requests, server.waits = documents(25), "metadata", {}, [], []
    server.output = tmp_path / "articles.jsonl"
    monkeypatch.setattr(nyt_articles, "URL", f"http://127.0.0.1:{server.server_port}/articlesearch.json")
    monkeypatch.setattr(nyt_articles, "time", SimpleNamespace(sleep=server.waits.append))
    monkeypatch.setenv("NYT_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")

    def run(*options):
        status = nyt_articles.main([str(server.output), "--begin", "2024-01-01", "--end", "2024-12-31", *options])
        server.said = "".join(capsys.readouterr())
        assert KEY not in server.said + "".join(path.read_text() for path in tmp_path.iterdir())
        return status

    server.run = run
    server.ids = lambda: [json.loads(line)["_id"] for line in server.output.read_text().splitlines()]
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def first_ids(count):
    return [f"id{index}" for index in range(count)]


@pytest.mark.parametrize("node", ["meta", "metadata"])
def test_pages_at_the_allowed_pace(mock, node):
    mock.node = node
    assert mock.run("--query", "crime & punishment", "--filter", 'section.name:"Books"') == 0
    assert (mock.ids(), mock.waits) == (first_ids(25), [12, 12])
    assert mock.requests[2] == {
        "api-key": KEY,
        "q": "crime & punishment",
        "fq": 'section.name:"Books"',
        "sort": "oldest",
        "begin_date": "20240101",
        "end_date": "20241231",
        "page": "2",
    }
    first = json.loads(mock.output.read_text().splitlines()[0])
    assert first == mock.documents[0] | {"headline": "Café\u2028number 0", "snippet": ""}
    assert list(mock.output.parent.iterdir()) == [mock.output]


def test_no_results(mock):
    mock.documents = []
    assert (mock.run(), mock.ids(), len(mock.requests)) == (0, [], 1)


def test_goes_past_a_thousand_results(mock):
    mock.documents = documents(2150, per_day=17)
    mock.faults = {120: 400}
    assert (mock.run(), mock.run(), mock.ids()) == (1, 0, first_ids(2150))
    assert len(mock.requests) < 230


def test_a_day_that_cannot_be_listed_is_an_error(mock):
    mock.documents = documents(1100, per_day=1050)
    assert mock.run() == 1
    assert "1,050 articles match on 2024-01-01" in mock.said


@pytest.mark.parametrize("fault", [429, 503, "hang up", "empty", "short", "forgotten"])
def test_retries_what_may_pass(mock, fault):
    mock.faults = {1: fault, 2: fault}
    assert (mock.run(), mock.ids(), mock.waits) == (0, first_ids(25), [12, 24, 48, 12])


@pytest.mark.parametrize(
    ("fault", "attempts", "message"),
    [
        (429, 4, "tomorrow"),
        (500, 4, "answered 500"),
        ("hang up", 4, "Check the connection"),
        ("empty", 4, "has 0 articles, though the service promised more"),
        ("short", 4, "has 3 articles"),
        (400, 1, "--filter"),
        (401, 1, "NYT_API_KEY"),
        (302, 1, "answered 302"),
        (200, 1, "not a page of search results"),
    ],
)
def test_gives_up_then_resumes(mock, fault, attempts, message):
    mock.faults = dict.fromkeys(range(2, 99), fault)
    assert (mock.run(), mock.ids(), len(mock.requests)) == (1, first_ids(20), 2 + attempts)
    assert message in mock.said
    mock.faults, mock.requests = {}, []
    assert (mock.run(), mock.ids(), len(mock.requests)) == (0, first_ids(25), 1)


def test_an_interruption_keeps_the_pages_and_another_search_starts_afresh(mock):
    def interrupt(_):
        assert mock.ids() == first_ids(10)  # on disk already, should the process be killed
        raise KeyboardInterrupt

    nyt_articles.time.sleep = interrupt
    assert (mock.run(), mock.ids()) == (130, first_ids(10))
    nyt_articles.time.sleep = mock.waits.append
    assert (mock.run("--query", "other"), mock.ids()) == (0, first_ids(25))
    assert [request["page"] for request in mock.requests] == ["0", "0", "1", "2"]


def test_adds_to_a_file_without_a_last_newline(mock):
    mock.output.write_text('{"_id": "id0"}')
    assert (mock.run(), mock.ids()) == (0, first_ids(25))


def test_leaves_another_kind_of_file_alone(mock):
    mock.output.write_text("a,b\n1,2\n")
    assert (mock.run(), mock.output.read_text(), mock.requests) == (1, "a,b\n1,2\n", [])


def test_a_key_repeated_in_an_article_is_not_written(mock):
    mock.documents[0]["web_url"] += f"?api-key={KEY}"
    assert (mock.run(), mock.ids()) == (0, first_ids(25))


@pytest.mark.parametrize(("key", "options"), [("", []), (KEY, ["--begin", "2025-01-01"]), (KEY, ["--end", "May"])])
def test_bad_usage_sends_nothing(mock, monkeypatch, key, options):
    monkeypatch.setenv("NYT_API_KEY", key)
    with pytest.raises(SystemExit, match="2"):
        mock.run(*options)
    assert mock.requests == []
