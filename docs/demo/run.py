"""`make demo`: a crash of stock lighteval mended, a script that pays once, a replay, and a page."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import paid_api

HERE = Path(__file__).resolve().parent
MODEL = "model_name=distilbert/distilgpt2,batch_size=2,cache_dir=stock-cache"
LIGHTEVAL = f"lighteval accelerate {MODEL} names --custom-tasks task.py --save-details"
SCRIPT = "python capitals.py"


def run(title, command):
    print(f"\n{title}\n$ {command}", flush=True)
    return subprocess.run(shlex.split(command), capture_output=True, text=True)


def succeed(title, command, *, show_stdout=True):
    """Shows evalcache's messages without the harness's log, and returns the command's stdout."""
    done = run(title, command)
    expect(done.returncode == 0, done.stderr)
    messages = [line for line in done.stderr.splitlines() if line.startswith("evalcache:")]
    print(*(done.stdout.splitlines() if show_stdout else ()), *messages, sep="\n")
    return done.stdout


def expect(condition, complaint):
    if not condition:
        sys.exit(f"The demo went wrong: {complaint}")


def cached_lighteval(title, tag="original", command=LIGHTEVAL):
    succeed(
        title, f"evalcache run --tag {tag} --report report.json -- {command}", show_stdout=False
    )
    results = max(Path("results").rglob("results_*.json"))  # Its name holds its time.
    score = json.loads(results.read_text())["results"]["all"]["em"]
    print(f"exact match: {score}")
    return score, json.loads(Path("report.json").read_text())["misses"]


def mend_a_crash():
    stock = run("1. Stock lighteval, on a task with two splits", LIGHTEVAL)
    error = stock.stderr[stock.stderr.rfind("TypeError") :].strip()
    expect(stock.returncode and error.startswith("TypeError"), f"no crash.\n{stock.stderr}")
    print(f"{error}\nexit status {stock.returncode}, after all inference, and no score")

    score, _ = cached_lighteval("2. The same command under evalcache")
    expect(cached_lighteval("3. Again") == (score, 0), "the rerun missed, or has another score.")


def pay_once_and_replay():
    Path("evalcache.toml").write_text("[prices.demo]\ninput = 15\noutput = 60\n")
    with paid_api.serving() as (url, bill):
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="demo")
        for title in ("4. A plain SDK script, against a stand-in for a paid API", "5. Again"):
            score = succeed(title, f"evalcache run --tag paper -- {SCRIPT}")
            print(f"calls paid for so far: {len(bill)}")
        expect(len(bill) == len(set(bill)), "a question was paid for twice.")
        succeed("6. Pack that run for a reviewer", "evalcache pack paper paper.zip")

    del os.environ["OPENAI_API_KEY"]
    title = "7. The reviewer replays it: no server, no key, and an empty store"
    replayed = succeed(title, f"evalcache run --store empty --from paper.zip --replay -- {SCRIPT}")
    expect(replayed == score, "the replay has another score.")


def compare_in_a_page(page):
    source = Path("task.py").read_text()
    Path("edited.py").write_text(source.replace('row["start"]', 'row["start"].lower()'))
    edited = LIGHTEVAL.replace("task.py", "edited.py")
    cached_lighteval("8. lighteval again, with the prompts in lower case", "lower-case", edited)
    succeed("9. What all these runs spent and saved", "evalcache usage")
    command = f"evalcache report original lower-case --out {shlex.quote(str(page))}"
    succeed("10. The two lighteval runs side by side", command)
    print(f"\nOpen it in a browser: {page.as_uri()}")


def main():
    page = Path("evalcache-demo.html").resolve()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(HERE, folder, dirs_exist_ok=True)
        os.chdir(folder)
        os.environ.update(
            PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            PYTHONPATH=str(HERE / "offline"),
            EVALCACHE_STORE=f"{folder}/store",
            HF_DATASETS_CACHE=f"{folder}/datasets",
            TYPER_STANDARD_TRACEBACK="1",
        )
        mend_a_crash()
        pay_once_and_replay()
        compare_in_a_page(page)


if __name__ == "__main__":
    main()
