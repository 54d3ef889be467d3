"""CSV tables produce the problems of real calls, regardless of their formatting."""

from pathlib import Path

import numpy as np
import pytest

import graphconv
from graphconv import InvalidValueError, TensorDesc
from graphconv.workloads import files, read
from graphconv.workloads.parse_context import MAX_WORKLOADS

TINY_TABLE = Path(__file__).parent / "fixtures" / "workloads" / "tiny.csv"
HEADER = "c,spatial,k,kernel"


@pytest.fixture
def write_table(tmp_path):
    def write_file(text):
        path = tmp_path / "layers.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file


def read_problems(path, **keywords):
    return [(workload.problem, workload.count) for workload in read(path, **keywords)]


def test_row_matches_problem_of_equivalent_call(write_table):
    path = write_table(
        "n,c,spatial,k,kernel,stride,padding,dilation,groups,bias,residual,activation,dtype,layout\n"
        "2,4,9x11,6,3x5,2x1,1x2,2x1,2,1,1,relu,float32,NCHW"
    )
    x, w, bias, residual = (
        np.ones(shape, np.float32) for shape in [(2, 4, 9, 11), (6, 2, 3, 5), 6, (2, 6, 4, 11)]
    )
    graph = graphconv.conv_graph(
        x, w, bias, (2, 1), (1, 2), (2, 1), 2, residual=residual, activation="relu"
    )
    assert read_problems(path) == [(graph.problem, 1)]


def test_transposed_row_uses_pytorch_weight_shape(write_table):
    path = write_table(f"{HEADER},transposed,stride,output_padding,groups\n4,5x5,6,3,1,2,1,2")
    ((problem, _),) = read_problems(path)
    assert (problem.w.shape, problem.output.shape) == ((4, 3, 3, 3), (1, 6, 12, 12))


def test_missing_columns_use_defaults_with_a_warning(write_table):
    warnings = []
    (workload,) = read(write_table(f"{HEADER}\n4,8x8,6,3"), note=warnings.append)
    assert workload.name == "layers:2"
    assert workload.problem.x == TensorDesc((1, 4, 8, 8), "float16", (0, 1, 32, 4))
    assert warnings[0].endswith("layers.csv: assuming batch 1, float16, channels_last")


def test_batch_sizes_expand_only_rows_without_n(write_table):
    path = write_table(f"n,{HEADER}\n,4,8x8,6,3\n5,4,8x8,6,3")
    assert [p.x.shape[0] for p, _ in read_problems(path, batch=[2, 3])] == [2, 3, 5]


def test_argument_overridden_by_file_emits_a_warning(write_table):
    warnings = []
    (workload,) = read(
        write_table(f"{HEADER},dtype\n4,8,6,3,bf16"), dtype="float32", note=warnings.append
    )
    assert workload.problem.dtype == "bfloat16"
    assert warnings[-1].endswith("the file overrides the given dtype")


FORMATTING_VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "upper case": str.upper,
    "byte order mark": lambda text: "\ufeff" + text,
    "CRLF line endings": lambda text: text.replace("\n", "\r\n"),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "title": lambda text: 'sep=,\nLayers, "final\n\n' + text,
    "title in another encoding": lambda text: ("Gr\xf6\xdfen\n" + text).encode("cp1252"),
    "comment": lambda text: text + "# the end\n",
    "quotes": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "empty last column": lambda text: text.replace("\n", ",\n"),
    "decimal points": lambda text: text.replace(",8,", ",8.0,"),
    "booleans and activation as words": lambda text: text.replace(
        "1,1,leaky_relu", "TRUE,yes,LeakyReLU"
    ),
    "exact exponents": lambda text: text.replace(",8,", ",8.00E+00,").replace(",120,", ",1.20e2,"),
    "markdown": lambda text: "```csv\n" + text.replace("\n", "\n---,:---:\n", 1) + "```\n",
    "comment that lists columns": lambda text: "# we use c,k,kernel,stride,groups\n" + text,
    "repeated header": lambda text: text + text.splitlines()[0],
}


@pytest.mark.parametrize("variant", FORMATTING_VARIANTS)
def test_formatting_variants_produce_identical_problems(write_table, variant):
    assert read_problems(
        write_table(FORMATTING_VARIANTS[variant](TINY_TABLE.read_text()))
    ) == read_problems(TINY_TABLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"title\n{HEADER}\n\n4,8x8,six,3", "line 4: k is 'six'"),
        (f'{HEADER}\n"1,024",8x8,6,3', "line 2: c is '1,024'"),
        (f"{HEADER}\n1.02E+03,8x8,6,3", r"line 2: c is '1.02E\+03'"),
        (f"{HEADER}\n1.5E+00,8x8,6,3", r"line 2: c is '1.5E\+00'"),
        (f"{HEADER}\n#REF!,8x8,6,3", "line 2: c is '#REF!'"),
        (f"{HEADER},output_padding\n4,8x8,6,3,1", "line 2: output_padding .* transposed"),
        (
            f"{HEADER},pad_h\n4,8x8,6,3,1",
            "line 1: column 'pad_h' is unknown; did you mean 'padding'",
        ),
        (
            f"{HEADER},batchsize\n4,8x8,6,3,8",
            "line 1: column 'batchsize' is unknown; did you mean 'n'",
        ),
        (
            f"{HEADER},has_bias\n4,8x8,6,3,1",
            "line 1: column 'has_bias' is unknown; did you mean 'bias'",
        ),
        (f"{HEADER}\n1.000,8x8,6,3", "line 2: c is '1.000'"),
        (f"{HEADER}\n1,024,8x8,6,3", "line 2: the row has 5 cells"),
        (f"{HEADER},stride\n4,8x8,6,3", "line 2: the row has 4 cells"),
        (f"{HEADER}\n4,,6,3", "line 2: spatial is empty"),
        (f"{HEADER}\n0,8x8,6,3", "line 2: c is 0"),
        (f"{HEADER}\n4,8,6,3x3", "line 2: kernel has 2 entries"),
        (f"{HEADER}\n4,2x2,6,3", "line 2: the filter of w spans"),
        (f"{HEADER},groups\n4,8x8,6,3,4", "line 2: groups is 4"),
        (f"{HEADER},bias\n4,8x8,6,3,2", "line 2: bias is '2'"),
        (f"{HEADER},dtype\n4,8x8,6,3,int4", "line 2: the layer has dtype int4"),
        (f'{HEADER}\n4,"8x8,6,3\n4,8x8,6,3', "line 2: the row has invalid quoting"),
        (
            f"{HEADER},strides\n4,8x8,6,3,2",
            "line 1: column 'strides' is unknown; did you mean 'stride'",
        ),
        (f"{HEADER},K\n4,8x8,6,3,2", "line 1: column 'k' occurs more than once"),
        ("c,k,kernel\n4,6,3", "line 1: column 'spatial' is missing"),
    ],
)
def test_invalid_table_reports_file_line_and_cause(write_table, text, message):
    with pytest.raises(InvalidValueError, match=rf"layers\.csv, {message}"):
        read(write_table(text))


def test_commented_header_keeps_its_first_column(write_table):
    ((problem, _),) = read_problems(write_table(f"# n,{HEADER}\n5,4,8x8,6,3"))
    assert problem.x.shape == (5, 4, 8, 8)


def test_all_invalid_rows_are_reported_in_one_error(write_table):
    with pytest.raises(InvalidValueError, match=r"line 2: .*\n.*line 4: "):
        read(write_table(f"{HEADER}\n4,8,6,?\n4,8,6,3\n?,8,6,3"))


def test_ignored_columns_and_comment_rows_emit_warnings(write_table):
    warnings = []
    path = write_table(f"name,{HEADER},owner\n#1,4,8,6,3,me\nhead,4,8,6,1,me")
    assert [workload.name for workload in read(path, note=warnings.append)] == ["head"]
    assert "ignoring the columns 'owner'" in warnings[0]
    assert "line 2: skipping a comment row" in warnings[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no convolution"), (HEADER, "no convolution"), (HEADER.encode("utf-16"), "UTF-8")],
)
def test_file_without_layers_is_rejected(write_table, text, message):
    with pytest.raises(InvalidValueError, match=message):
        read(write_table(text))


def test_files_exceeding_limits_are_rejected(write_table):
    with pytest.raises(InvalidValueError, match=f"more than {MAX_WORKLOADS} problems"):
        read(write_table(HEADER + "\n4,8,6,3" * (MAX_WORKLOADS + 1)))
    with (path := write_table("")).open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(InvalidValueError, match="limit of 64 MiB"):
        read(path)
