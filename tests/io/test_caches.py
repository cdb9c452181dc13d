"""A cache that a crash has cut short is rebuilt."""

import ctypes

from maxmoe.kernels.native import build


def test_a_truncated_kernel_library_is_compiled_again(tmp_path, monkeypatch, caplog):
    (tmp_path / "answer.cc").write_text('extern "C" __attribute__((visibility("default"))) int answer() { return 42; }')
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    monkeypatch.setattr(build, "_PARTS", {"training": ["answer"]})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library = build.build([])
    library.write_bytes(library.read_bytes()[:5000])
    caplog.clear()
    with caplog.at_level("INFO"):
        assert ctypes.CDLL(build.build([])).answer() == 42
        assert build.build([]) == library
    assert caplog.messages == ["Compiling the CPU's training kernels, again, since their file is damaged"]
