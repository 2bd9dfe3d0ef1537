import html
import re
import shutil
import subprocess

import pytest
from made_runs import add_score, make_sweep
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
