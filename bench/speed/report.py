"""Prints the tables of a file that bench.speed.run wrote."""

import argparse
import sys
from pathlib import Path
from statistics import median

from pydantic import TypeAdapter, ValidationError

from bench.markdown_table import markdown_table
from graft.base.files import read_json
from graft.commands.bench.results import GRAFT, Results, number
from graft.commands.bench.workloads import CACHED
from graft.errors import GraftError

MAIN_PEER = "llama.cpp Q4_0"


def load(path: Path) -> Results:
    try:
        return TypeAdapter(Results).validate_python(read_json(path))
    except (GraftError, ValidationError) as error:
        sys.exit(
            f"error: {path} is not a file that bench.speed.run wrote: {error.__cause__ or error}"
        )


def paired_ratios(numerators: dict[int, float], denominators: dict[int, float]) -> list[float]:
    """One for each round that has both."""
    return [value / denominators[i] for i, value in numerators.items() if i in denominators]


def ratios_to(results: Results, figure: str, peer: str) -> list[float]:
    return paired_ratios(results.by_round(figure), results.by_round(figure, peer))


def peers_of(results: Results) -> list[str]:
    """The main one first."""
    peers = dict.fromkeys(run.program for run in results.runs if run.program != GRAFT)
    return sorted(peers, key=lambda peer: peer != MAIN_PEER)


def median_cell(values: list[float]) -> str:
    return number(median(values)) if values else ""


def ratio_cells(ratios: list[float]) -> list[str]:
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
    return [f"{median(ratios):.2f}", spread, str(len(ratios))] if ratios else ["", "", ""]


def peer_cells(results: Results, figure: str, peer: str) -> list[str]:
    ratios = ratios_to(results, figure, peer)
    return [median_cell(results.values(figure, peer)), *ratio_cells(ratios)]


def main_table(results: Results, peer: str) -> str:
    rows = []
    for name, row in results.measured_rows().items():
        ours, theirs = median_cell(results.values(name)), peer_cells(results, name, peer)
        rows.append([row.label, ours, *theirs, *results.ceiling_cells(name)])
    cost = paired_ratios(results.by_round("mixed"), results.by_round("base"))
    if cost and results.sizes.num_adapters:
        title = f"graft with {results.sizes.num_adapters} adapters against graft with none"
        rows.append([title, "", "", *ratio_cells(cost), "", ""])
    header = ["Workload", GRAFT, peer, "Ratio", "Range of ratios", "Rounds", "Ceiling", "Share"]
    return markdown_table(header, rows)


def other_peers_table(results: Results, peers: list[str]) -> str:
    rows = [
        [peer if index == 0 else "", row.label, *peer_cells(results, name, peer)]
        for peer in peers
        for index, (name, row) in enumerate(results.measured_rows(peer).items())
    ]
    header = ["Peer", "Workload", "Its figure", "Ratio", "Range of ratios", "Rounds"]
    return markdown_table(header, rows)


def markdown(results: Results) -> str:
    peers, notes = peers_of(results), results.notes()
    tables = [main_table(results, peers[0] if peers else MAIN_PEER)]
    if peers[1:]:
        tables.append(other_peers_table(results, peers[1:]))
    shares = {each: results.values(CACHED, each) for each in [GRAFT, *peers]}
    if cached := [f"{each} {median(values):.0%}" for each, values in shares.items() if values]:
        notes.append(f"Prompt tokens that classification took from a cache: {', '.join(cached)}.")
    return "\n\n".join([*tables, " ".join(notes)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what bench.speed.run wrote with --json")
    print(markdown(load(parser.parse_args().results)))


if __name__ == "__main__":
    main()
