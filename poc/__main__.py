import argparse
import collections
import json
import sys

from poc.suite import CASES, ERROR, VULNERABLE, run


def main():
    by_name = {case.name: case for case in CASES}
    parser = argparse.ArgumentParser(
        prog="python -m poc",
        description="Test the importable harnesses for cache faults. "
        "Exits 1 if any case is vulnerable, and 2 if one could not be judged.",
        epilog=f"Cases: {', '.join(by_name)}",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these cases")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in by_name]:
        parser.error(f"no case is named {unknown[0]!r}. Choose from: {', '.join(by_name)}")

    results = []
    for name in arguments.names or by_name:
        result = run(by_name[name])
        results.append(result)
        if not arguments.json:
            print(f"{result.verdict:<11} {result.name}: {result.title}")
            print("".join(f"    {line}\n" for line in result.evidence), flush=True)

    totals = collections.Counter(result.verdict for result in results)
    if arguments.json:
        print(json.dumps({"cases": list(map(vars, results))}, indent=2))
    else:
        print(", ".join(f"{number} {verdict}" for verdict, number in sorted(totals.items())))
    return 2 if totals[ERROR] else 1 if totals[VULNERABLE] else 0


sys.exit(main())
