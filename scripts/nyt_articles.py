"""Collect results from the New York Times Article Search API as JSON Lines, one article a line.

NYT_API_KEY=... python scripts/nyt_articles.py books.jsonl --begin 2024-01-01 --end 2024-03-31 --query novel

Repeat a command that was interrupted, and it goes on where it stopped. The publisher's terms forbid training
models on its content without consent: read https://developer.nytimes.com/terms first.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import httpx

URL = "https://api.nytimes.com/svc/search/v2/articlesearch.json"
PAUSE = 12.0  # seconds: five requests a minute
ATTEMPTS = 4  # with waits of 2, 4 and 8 pauses, which outlast the limit for a minute but not that for a day
PAGE_SIZE, MOST_RESULTS = 10, 1000
FIELDS = ("_id", "web_url", "pub_date", "section_name", "abstract", "snippet")
REMEDIES = {
    400: "Check --query and --filter.",
    401: "Check NYT_API_KEY, and that Article Search is enabled for it.",
    429: "The 500 requests of the day may be used up. Repeat the command tomorrow.",
}


class Failure(Exception):
    """Its message is for the user."""


class Place(NamedTuple):
    """One page of the results from a range of days."""

    begin: date
    end: date
    page: int


class Search:
    """Paced requests for the pages of one search."""

    def __init__(self, client: httpx.Client, url: str, parameters: dict[str, str]) -> None:
        self.client, self.url, self.parameters = client, url, parameters
        self.started = False

    def page(self, place: Place) -> tuple[list[dict[str, Any]], int]:
        """Its articles, and how many there are on all pages."""
        begin, end, number = place
        dates = {"begin_date": f"{begin:%Y%m%d}", "end_date": f"{end:%Y%m%d}"}
        for attempt in range(ATTEMPTS):
            articles, hits = results(self._get(dates | {"page": str(number)}, attempt))
            # A later page is only asked for after a promise of more, whatever its own count says.
            promised = min(PAGE_SIZE, max(hits - number * PAGE_SIZE, number > 0))
            if len(articles) >= promised:
                return articles, hits
        raise Failure(
            f"Page {number} for {begin} to {end} has {len(articles)} articles, though the service promised more. "
            "Repeat the command later."
        )

    def _get(self, parameters: dict[str, str], failures: int) -> httpx.Response:
        # The URL holds the key, and a body or an exception may repeat it. So a message quotes none of them.
        for attempt in range(failures, ATTEMPTS):
            if self.started:
                time.sleep(PAUSE * 2**attempt)
            self.started = True
            try:
                response = self.client.get(self.url, params=self.parameters | parameters)
            except httpx.RequestError as error:
                problem = f"The request failed with {type(error).__name__}. Check the connection."
                continue
            if response.is_success:
                return response
            status = response.status_code
            problem = f"The server answered {status}. {REMEDIES.get(status, 'Try again later.')}"
            if status != 429 and not response.is_server_error:
                break
        raise Failure(problem)


def results(response: httpx.Response) -> tuple[list[dict[str, Any]], int]:
    try:
        body = response.json()["response"]
        # The specification calls this node "meta", and real responses call it "metadata".
        hits = int(body["metadata" if "metadata" in body else "meta"]["hits"])
        return [article(document) for document in body["docs"] or []], hits
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Failure("The server's answer is not a page of search results. Try again later.") from None


def article(document: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(document["_id"], str):
        raise TypeError
    headline = (document.get("headline") or {}).get("main")
    return {name: document.get(name) or "" for name in FIELDS} | {"headline": headline or ""}


def pages(search: Search, place: Place, last_day: date) -> Iterator[tuple[list[dict[str, Any]], Place]]:
    """Each page's articles, with the page to ask for next. Dates with too many results are split in half."""
    while place.begin <= last_day:
        begin, end, number = place
        articles, hits = search.page(place)
        if hits > MOST_RESULTS and begin == end:
            raise Failure(
                f"{hits:,} articles match on {begin}, and the service lists {MOST_RESULTS:,} at most. "
                "Narrow the search with --query or --filter."
            )
        if hits > MOST_RESULTS:
            place = Place(begin, begin + (end - begin) / 2, 0)
        elif (number + 1) * PAGE_SIZE < hits:
            place = Place(begin, end, number + 1)
        else:
            place = Place(end + timedelta(1), min(last_day, end + 2 * (end - begin + timedelta(1))), 0)
        yield articles, place


def known_ids(path: Path) -> set[str]:
    """Of the articles that the file holds already."""
    if not path.exists():
        return set()
    try:
        with path.open(encoding="utf-8") as lines:
            return {json.loads(line)["_id"] for line in lines if line.strip()}
    except (ValueError, LookupError, TypeError):
        raise Failure(f"{path} has a line that is no article. Remove that line, or choose another file.") from None


def collect(arguments: argparse.Namespace, key: str) -> None:
    output: Path = arguments.output
    bookmark = output.with_name(output.name + ".resume")
    request = [arguments.query, arguments.filter, str(arguments.begin), str(arguments.end)]
    seen, place = known_ids(output), Place(arguments.begin, arguments.end, 0)
    if seen and bookmark.exists() and (mark := json.loads(bookmark.read_bytes()))["request"] == request:
        place = Place(date.fromisoformat(mark["begin"]), date.fromisoformat(mark["end"]), mark["page"])
    given = {"api-key": key, "q": arguments.query, "fq": arguments.filter, "sort": "oldest"}
    with httpx.Client(timeout=30) as client, output.open("a", encoding="utf-8", newline="\n") as file:
        if file.tell() and not output.read_bytes().endswith(b"\n"):
            file.write("\n")
        search = Search(client, arguments.url, {name: value for name, value in given.items() if value})
        for articles, following in pages(search, place, arguments.end):
            new = {item["_id"]: item for item in articles if item["_id"] not in seen}
            text = "".join(json.dumps(item) + "\n" for item in new.values())
            file.write(text.replace(key, "REDACTED"))
            file.flush()
            seen.update(new)
            draft = bookmark.with_name(bookmark.name + ".new")
            draft.write_text(json.dumps({"request": request, **following._asdict()}, default=str))
            draft.replace(bookmark)
            print(f"{len(seen):,} articles in {output}", file=sys.stderr)
    bookmark.unlink(missing_ok=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path, help="the file to add to")
    parser.add_argument("--begin", type=date.fromisoformat, required=True, help="the first day, as YYYY-MM-DD")
    parser.add_argument("--end", type=date.fromisoformat, required=True, help="the last day")
    parser.add_argument("--query", help="words to search for")
    parser.add_argument("--filter", help='such as section.name:"Books"')
    parser.add_argument("--url", default=URL, help="where to send the requests, and so the key")
    arguments = parser.parse_args(argv)
    if arguments.begin > arguments.end:
        parser.error("--begin is after --end. Swap them.")
    if not (key := os.environ.get("NYT_API_KEY", "").strip()):
        parser.error("Set NYT_API_KEY to a key from https://developer.nytimes.com.")
    try:
        collect(arguments, key)
    except (Failure, OSError) as error:
        print(f"{error} What was collected is kept.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. What was collected is kept, and the same command goes on from there.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
