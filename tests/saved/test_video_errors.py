import sys
from pathlib import Path


def test_an_mp4_without_ffmpeg_is_refused_with_the_fix(train, refusal, monkeypatch):
    train("experiment=plain updates=1 output_dir=run")
    line = "eval run --episodes 1 --video film.mp4"
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(Path("absent").absolute()))
    assert "needs ffmpeg" in refusal(line)
    monkeypatch.delenv("IMAGEIO_FFMPEG_EXE")
    monkeypatch.setattr("imageio_ffmpeg._utils._get_ffmpeg_exe", lambda: None)
    assert "needs ffmpeg" in refusal(line)
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert 'pip install -e ".[video]"' in refusal(line)
    assert not Path("film.mp4").exists()
