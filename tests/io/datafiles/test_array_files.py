"""NPZ and MAT arrays pair each value with its own coordinates."""

import struct
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

from lossjump.errors import InputError
from lossjump.io.datafiles import limits
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource

x, t = np.array([1.0, 2, 3]), np.array([4.0, 5])
X, T = np.meshgrid(x, t, indexing="ij")
U = 10 * X + T


pytestmark = pytest.mark.usefixtures("in_process_readers")


@pytest.fixture(params=["a b.npz", "a b.mat"])
def path(request, tmp_path):
    return tmp_path / request.param


def save_and_read_rows(path, arrays=None, axis_names="xt", **options):
    """Save any `arrays` to `path`, in the format of its suffix, and return its observations."""
    if arrays and path.suffix == ".mat":
        savemat(path, arrays, do_compression=True)
    elif arrays:
        np.savez_compressed(path, **arrays)
    return DataReader(path.parent, list(axis_names)).read_observations(
        DataSource(file=path.name, **options), ["u"]
    )


@pytest.mark.parametrize(
    ("arrays", "options", "point_count", "expected_note"),
    [
        ({"x": x, "t": t, "u": U}, {}, 6, "3 x 2 grid in the order [x, t]"),
        ({"x": x[:, None], "t": t[None], "u": U.T}, {}, 6, "2 x 3 grid in the order [t, x]"),
        ({"x": x[:2], "t": t, "u": U[:2]}, {"axes": ("x", "t")}, 4, "[x, t]"),
        ({"x": x[:2], "t": t, "u": U[:2].T}, {"axes": ("t", "x")}, 4, "[t, x]"),
        ({"X": X.T, "T": T.T, "U": U.T}, {"axes": ("t", "x")}, 6, "entry by entry"),
        ({"x": X.reshape(6, 1), "t": T.reshape(1, 6), "u": U.ravel()}, {}, 6, ""),
        ({"x": x, "t": 4, "u": U[:, 0].astype(int)}, {}, 3, "t has one value, 4.0,"),
        ({"x": x, "t": t, "u": np.where(X == 2, np.nan, U)}, {}, 4, "no observed value: 2"),
        ({"x": x, "t": t, "w": U, "u": {"a": 1}}, {"columns": {"u": "w"}}, 6, "extra arrays: 'u'"),
    ],
)
def test_arrays_pair_values_with_coordinates(path, arrays, options, point_count, expected_note):
    result = save_and_read_rows(path, arrays, **options)
    assert len(np.unique(result.points, axis=0)) == len(result.points) == point_count
    assert result.points.dtype == result.values.dtype == np.float64
    assert_array_equal(result.values[:, 0], result.points @ [10, 1])
    assert expected_note in " ".join(result.notes)


def test_grid_of_four_axes_reads_in_every_order(path):
    vectors = {axis: np.arange(2.0 + i) for i, axis in enumerate("xyzt")}
    weights = [1000, 100, 10, 1]
    u = np.stack(np.meshgrid(*vectors.values(), indexing="ij"), axis=-1) @ weights
    for order in permutations(range(4)):
        result = save_and_read_rows(path, {**vectors, "u": u.transpose(order)}, "xyzt")
        assert_array_equal(result.values[:, 0], u.ravel())
        assert_array_equal(result.points @ weights, u.ravel())


@pytest.mark.parametrize(
    ("changes", "options", "expected_message"),
    [
        ({"x": x[:2], "u": U[:2]}, {}, r"ambiguous .* `axes: \[x, t\]` or `axes: \[t, x\]`"),
        ({}, {"axes": ("t", "x")}, r"contradicts `axes: \[t, x\]`"),
        ({"x": X, "t": T}, {"axes": ("t", "x")}, "puts t along dimension 1"),
        ({"x": X, "t": T, "u": U.T}, {}, "incompatible shapes"),
        ({"u": U.ravel()}, {}, r"does not match .*x has 3, t has 2"),
        ({"u": x}, {}, "does not match"),
        ({"u": 1.0}, {}, "does not match"),
        ({"u": U + 1j}, {}, "'u' .* is complex"),
        ({"u": "text"}, {}, "holds no numbers|class char"),
        ({"u": np.empty((0, 2))}, {}, "holds no numbers"),
        ({"u": {"a": 1}}, {}, "never unpickled|class struct"),
        ({"u": np.where(U == 25, np.inf, U)}, {}, "'u': the point x = 2, t = 5 has an infinite"),
        ({"t": [4, np.nan]}, {}, "'t': .* no finite coordinate"),
    ],
)
def test_invalid_array_error_names_file_and_cause(path, changes, options, expected_message):
    with pytest.raises(InputError, match=f"{path.name}: .*({expected_message})"):
        save_and_read_rows(path, {"x": x, "t": t, "u": U, **changes}, **options)


@pytest.mark.parametrize("limit", ["MAX_ARRAY_BYTES", "MAX_ROWS"])
def test_arrays_over_a_limit_are_refused(path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(InputError, match="over the limit of 5"):
        save_and_read_rows(path, {"x": x, "t": t, "u": U})


def test_truncated_files_are_refused(path):
    save_and_read_rows(path, {"x": x, "t": t, "u": U})
    content = path.read_bytes()
    for length in range(0, len(content) - 8, 7):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"cannot be read|no array"):
            save_and_read_rows(path)


@pytest.mark.parametrize(
    ("name", "columns"), [("w", {}), ("u", {}), ("w", {"u": "w[0]", "v": "w[:, :, 1]"})]
)
def test_stacked_array_yields_one_field_per_component(tmp_path, name, columns):
    np.savez(tmp_path / "a.npz", x=x, t=t, **{name: np.stack([U, -U], axis=-1)})
    rows = DataReader(tmp_path, "xt").read_observations(
        DataSource(file="a.npz", columns=columns), "uv"
    )
    assert_array_equal(rows.values, rows.points @ [[10, -10], [1, -1]])
    assert f"Read v from the array '{name}[" in " ".join(rows.notes)


def test_grid_whose_width_equals_the_field_count_is_one_field(tmp_path):
    np.savez(tmp_path / "a.npz", x=x, t=t, u=U)
    rows = DataReader(tmp_path, "xt").read_observations(DataSource(file="a.npz"), "uv")
    assert_array_equal(rows.values, np.c_[U.ravel(), [np.nan] * 6])


def test_components_select_axes_and_fields(path):
    table = {"a": np.c_[T.ravel(), U.ravel(), X.ravel()]}
    rows = save_and_read_rows(path, table, columns={"x": "a[2]", "t": "a[0]", "u": "a[1]"})
    assert_array_equal(rows.values[:, 0], rows.points @ [10, 1])
    with pytest.raises(InputError, match=r"'a\[3\]' is not in an array of shape \(6, 3\)"):
        save_and_read_rows(path, columns={"x": "a[3]", "t": "a[1]", "u": "a[2]"})


@pytest.mark.parametrize(
    ("file", "columns", "shape", "initial"),
    [
        ("burgers_shock.mat", {"u": "usol"}, (256, 100), lambda x: -np.sin(np.pi * x)),
        ("AC.mat", {"u": "uu", "t": "tt"}, (512, 201), lambda x: x**2 * np.cos(np.pi * x)),
    ],
)
def test_reference_files_start_at_their_initial_conditions(
    reference_data_directory, file, columns, shape, initial
):
    result = save_and_read_rows(reference_data_directory / file, columns=columns)
    is_initial = result.points[:, 1] == 0
    assert (len(is_initial), is_initial.sum()) == (shape[0] * shape[1], shape[0])
    assert_allclose(result.values[is_initial, 0], initial(result.points[is_initial, 0]), atol=1e-3)


def encode_mat_element(type_code, payload):
    return struct.pack("<II", type_code, len(payload)) + payload + bytes(-len(payload) % 8)


def encode_mat_object(name, matlab_class):
    """Return an opaque variable as MATLAB stores a `string` or `datetime`, which SciPy cannot."""
    int8, int32, uint32, matrix, uint32_class, opaque_class = 1, 5, 6, 14, 13, 17
    reference = [
        (uint32, struct.pack("<II", uint32_class, 0)),
        (int32, struct.pack("<ii", 6, 1)),
        (int8, b""),
        (uint32, struct.pack("<6I", 0xDD000000, 2, 1, 1, 1, 1)),
    ]
    elements = [
        (uint32, struct.pack("<II", opaque_class, 0)),
        *((int8, text.encode()) for text in (name, "MCOS", matlab_class)),
        (matrix, b"".join(encode_mat_element(*element) for element in reference)),
    ]
    return encode_mat_element(matrix, b"".join(encode_mat_element(*item) for item in elements))


@pytest.mark.parametrize("matlab_class", ["string", "datetime", "table"])
def test_mat_ignores_opaque_objects_unless_selected(tmp_path, matlab_class):
    path, header_size = tmp_path / "a.mat", 128
    savemat(path, {"x": x, "t": t, "u": U})
    content, opaque = path.read_bytes(), encode_mat_object("label", matlab_class)
    path.write_bytes(content[:header_size] + opaque + content[header_size:])
    assert_array_equal(save_and_read_rows(path).values[:, 0], U.ravel())
    with pytest.raises(InputError, match=f"'label' is of class {matlab_class}"):
        save_and_read_rows(path, columns={"t": "label"})


def test_mat_4_is_read(tmp_path):
    savemat(tmp_path / "a.mat", {"x": x, "t": t, "u": U}, format="4")
    assert_array_equal(save_and_read_rows(tmp_path / "a.mat").values[:, 0], U.ravel())
