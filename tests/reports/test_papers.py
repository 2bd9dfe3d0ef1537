import csv
import html
import re
import shutil
import subprocess

import pytest
from made_runs import add_rows, add_score, make_run, make_sweep
from markdown_it import MarkdownIt

from diffuse.cli.main import main
from diffuse.reports import table_files

TEXTS = [
    *("a|b", r"\input{x}", "50% & $5 #1 ~^", "_a_ *b* `c` x_y", "[1](x)", "*", "a--b"),
    *('<b>"&amp;', "line\nbreak"),
]


def test_a_report_writes_a_sweep_s_means_for_a_paper(tmp_path):
    scores = {(0.1, 0): 210.0, (0.1, 1): 214.0, (0.2, 0): 98.0, (0.2, 1): 99.0}
    points = [
        ({"aux.learning_rate": rate, "seed": seed}, "done", {"score": score, "loss": score / 400})
        for (rate, seed), score in scores.items()
    ]
    make_sweep(tmp_path / "sweep", points)
    assert main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "sweep" / "table.md").read_text().splitlines() == [
        "| aux.learning_rate | seeds | fid ↓ | loss |",
        "| --: | --: | --: | --: |",
        "| 0.2 | 2 | **98.50** ± 0.71 | 0.2462 ± 0.0018 |",
        "| 0.1 | 2 | 212.00 ± 2.83 | 0.5300 ± 0.0071 |",
    ]
    assert (tmp_path / "sweep" / "table.tex").read_text().splitlines()[1:] == [
        r"\begin{tabular}{rrrr}",
        r"\toprule",
        r"aux.learning\_rate & seeds & fid $\downarrow$ & loss \\",
        r"\midrule",
        r"0.2 & 2 & $\mathbf{98.50} \pm 0.71$ & $0.2462 \pm 0.0018$ \\",
        r"0.1 & 2 & $212.00 \pm 2.83$ & $0.5300 \pm 0.0071$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_unlike_scores_have_no_winner_and_a_failure_has_no_score(tmp_path):
    states = ["done", "done", "done", "failed"]
    sweep = make_sweep(tmp_path, [({"a": a}, state, {}) for a, state in enumerate(states)])
    for trial, count in zip(sweep.trials, (100, 1000, 1000, 1000), strict=True):
        add_score(trial.folder, 1.0 + trial.fields["a"], num_samples=count)
        trial.refresh()
    head, _, *body = table_files.markdown(sweep).splitlines()
    assert [head, *body] == [
        "| a | seeds | status | fid ↓ | loss | rank | scored.num_samples |",
        "| 1 | 1 | done | 2.000 | 1.000 | A1 | 1000 |",
        "| 2 | 1 | done | 3.000 | 1.000 | A2 | 1000 |",
        "| 0 | 1 | done | 1.000 | 1.000 | B1 | 100 |",
        "| 3 | 0 | failed |  |  |  |  |",
    ]


def solvers(folder):
    points = [({"aux.solver": s, "seed": n}, "done", {}) for s in ("euler", "heun") for n in (0, 1)]
    sweep = make_sweep(folder, points)
    for trial, (score, count) in zip(sweep.trials, [(9, 8), (7, 8), (4, 15), (2, 15)], strict=True):
        solver = {"type": "euler"} if count == 8 else {"type": "heun", "order": 2}
        settings = {"sampler": {"solver": solver}}
        rows = [{"collection": "fid", "fid": score, "kid": 0.5, "nfe": count, "settings": settings}]
        rows.append({"collection": "memorisation", "copies": 0.0, "nfe": 99, "settings": {"a": 1}})
        add_rows(trial.folder, [row | {"step": 30} for row in rows])
        trial.refresh()
    return sweep


def read_csv(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_tables_give_the_evaluations_behind_the_score_which_may_differ_in_a_ranking(tmp_path):
    sweep = solvers(tmp_path)
    head, _, *body = table_files.markdown(sweep).splitlines()
    assert head == "| aux.solver | seeds | nfe | fid ↓ | kid | loss |"
    assert [row.split(" | ")[2:4] for row in body] == [
        ["15", "**3.000** ± 1.414"],
        ["8", "8.000 ± 1.414"],
    ]
    table_files.write_csv(sweep)
    head, *body = read_csv(tmp_path / "results.csv")
    assert [row[head.index("nfe")] for row in body] == ["8", "8", "15", "15"]


def test_chosen_columns_and_headings_stay_text_and_outlast_the_command(tmp_path):
    solvers(tmp_path)
    chosen = r"--columns=Solver==1+1, nfe = <b>N&E</b>", r"--columns=fid=FID\, 5% \x,copies"
    assert main(["report", str(tmp_path), *chosen]) == main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "table.tex").read_text().splitlines()[3:6:2] == [
        r"=1+1 & \textless{}b\textgreater{}N\&E\textless{}/b\textgreater{} & "
        r"FID, 5\% \textbackslash{}x $\downarrow$ & copies \\",
        r"heun & 15 & $\mathbf{3.000} \pm 1.414$ & $0.000 \pm 0.000$ \\",
    ]
    head, best, _ = read_csv(tmp_path / "table.csv")
    assert head[:4] == ["'=1+1", "<b>N&E</b>", r"FID, 5% \x", r"FID, 5% \x std"]
    assert best[:4] == ["heun", "15", "3.0", str(2**0.5)]
    page = (tmp_path / "report.html").read_text()
    assert page.count("<button>&lt;b&gt;N&amp;E&lt;/b&gt;</button>") == 2 and "<b>N&E" not in page

    assert main(["report", str(tmp_path), "--columns="]) == 0
    assert (tmp_path / "table.md").read_text().startswith("| aux.solver | seeds | nfe |")


@pytest.mark.parametrize(
    ("columns", "message"),
    [("fidd", "no column 'fidd'. Did you mean 'fid'"), ("fid,fid=A", "names 'fid' twice")],
)
def test_a_wrong_column_is_refused_and_nothing_is_kept(columns, message, tmp_path, capsys):
    solvers(tmp_path)
    before = set(tmp_path.iterdir())
    assert main(["report", str(tmp_path), f"--columns={columns}"]) == 2
    assert message in capsys.readouterr().err and set(tmp_path.iterdir()) == before


def test_runs_of_no_sweep_get_a_table_and_no_choice_hides_unlike_scores(tmp_path):
    for name, count in (("dit", 100), ("imf", 1000)):
        add_score(make_run(tmp_path / name, config={"aux": {"a": name}}), 5.0, num_samples=count)
    assert main(["report", str(tmp_path), "--columns=name=Model,fid"]) == 0
    assert (tmp_path / "table.md").read_text().splitlines()[::3] == [
        "| Model | fid ↓ | rank |",
        "| dit | 5.000 | B1 |",
    ]


@pytest.fixture
def awkward(tmp_path):
    return make_sweep(tmp_path, [({"a|_": text}, "pending", None) for text in TEXTS])


def test_the_user_s_text_stays_text_in_markdown(awkward):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(table_files.markdown(awkward))
    cells = re.findall(r"<tr>\n<t[hd][^>]*>([^<]*)</t[hd]>", page)
    assert list(map(html.unescape, cells)) == ["a|_", *TEXTS[:-1], r"line\nbreak"]


def test_the_user_s_text_stays_text_in_latex(awkward):
    assert [line.partition(" & ")[0] for line in table_files.latex(awkward).splitlines()[5:-2]] == [
        r"a\textbar{}b",
        r"\textbackslash{}input\{x\}",
        r"50\% \& \$5 \#1 \textasciitilde{}\textasciicircum{}",
        r"\_a\_ {*}b{*} \`{}c\`{} x\_y",
        "{[}1](x)",
        "{*}",
        "a-{}-b",
        r"\textless{}b\textgreater{}\texttt{" + '"' + r"}\&amp;",
        r"line\textbackslash{}nbreak",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles_the_table(awkward, tmp_path):
    table_files.write_paper_tables(awkward)
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(start + r"\input{table}\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
