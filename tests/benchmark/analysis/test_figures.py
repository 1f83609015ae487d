from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from analysis.figures import draw_study
from analysis.grouping import group_runs
from analysis.loading import load_runs
from analysis.runs import RETURN
from study_helpers import RAA_TD3, RUNS, run_plot, write_run


def draw_runs(*metrics):
    return draw_study(group_runs(load_runs([RUNS])), metrics or (RETURN,))


def test_episode_metrics_are_smoothed_others_are_averaged_and_unfinished_runs_are_dashed():
    rows = "".join(f"{n},charts/episodic_return,{n}\n{n},debug/x,{n if n > 1 else 'nan'}\n" for n in range(1, 541))
    write_run("a", [0, 1, 2], extra_rows=rows)
    write_run("b", [], extra_rows=rows, seed=2)
    episode_axes, debug_axes = draw_runs("charts/episodic_return", "debug/x").axes
    finished, unfinished = episode_axes.lines
    assert finished.get_xydata()[-1].tolist() == unfinished.get_xydata()[-1].tolist() == [540, 490.5]
    assert (finished.get_linestyle(), unfinished.get_linestyle()) == ("-", "--")
    assert debug_axes.lines[0].get_xydata()[:2].tolist() == [[9, 5.5], [18, 14]]


def test_figure_has_one_legend_and_a_variant_has_one_color():
    write_run("a", [0, 1, 2])
    write_run("b", [0, 1, 2], RAA_TD3)
    write_run("c", [0, 1, 2], RAA_TD3, env_id="Other-v0")
    figure = draw_runs()
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["TD3", "RAA-TD3"]
    td3_color, raa_color = (line.get_color() for line in legend.get_lines())
    assert td3_color != raa_color
    assert [[line.get_color() for line in axes.lines] for axes in figure.axes] == [[td3_color, raa_color], [raa_color]]


def test_many_variants_have_distinct_styles_and_a_legend_inside_the_figure():
    for m in range(2, 14):
        write_run(str(m), [0, 1, 2], RAA_TD3, m=m, exp_name=f"a long experiment name {m}")
    figure = draw_runs()
    assert len({(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines}) == 12
    assert figure.legends[0].get_window_extent().width <= figure.bbox.width


def test_band_is_the_t_interval_clipped_to_the_range_of_the_seeds():
    for seed, returns in enumerate([[0, 1, 500], [0, 2, 500], [0, 3, 500], [0, 4, 500], [0, 5, 0]]):
        write_run(str(seed), returns, seed=seed)
    vertices = draw_runs().axes[0].collections[0].get_paths()[0].vertices
    bounds = [np.unique(vertices[vertices[:, 0] == step, 1]).tolist() for step in (1200, 1800)]
    assert bounds == [pytest.approx([1.037, 4.963], abs=0.001), pytest.approx([122.4, 500], abs=0.1)]


def test_pdf_has_truetype_fonts(capsys):
    write_run("a", [0, 1, 2])
    run_plot(capsys, out=Path("curves.pdf"))
    content = Path("curves.pdf").read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content


@pytest.mark.parametrize(
    ("text", "markdown"),
    [
        ("_mine", r"\_mine"),
        ("$_$", r"\$\_\$"),
        ("<b>a&amp;", r"\<b\>a\&amp;"),
        ("*a* `b`", r"\*a\* \`b\`"),
        (r"a|b\c_d", r"a\|b\\c_d"),
    ],
)
def test_user_text_is_shown_as_typed_in_figures_and_tables(text, markdown, capsys):
    write_run("a", [0, 1, 2], text, env_id=f"{text}-v0")
    write_run("b", [0, 1, 2], env_id=f"{text}-v0")
    rows, _ = run_plot(capsys, labels=("TD3", f"{text}!"))
    assert {row["Variant"] for row in rows} == {markdown, f"{markdown}!"}
    figure_texts = {element.text for element in ElementTree.parse("curves.svg").iterfind(".//{*}text")}
    assert {text, f"{text}!", f"{text}-v0"} <= figure_texts
