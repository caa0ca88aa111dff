import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.errors import InputError
from mlcli.utils.encoding import read_text


def write_table(path, header, labels, encoding):
    """Write a table that is mostly digits, and return its text."""
    text = f"{header}\n" + "".join(f"{row / 7:.3f},{label}\n" for row, label in enumerate(labels.split() * 20))
    path.write_bytes(text.encode(encoding))
    return text


@given(
    st.text(st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(',"\n'), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_unicode_text_is_decoded(tmp_path, text, encoding):
    (tmp_path / "text.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "text.txt", 10_000) == text


@pytest.mark.parametrize(
    ("header", "labels", "encoding"),
    [
        ("x,label", "été", "utf-8"),
        ("x,label", "été", "cp1252"),
        ("x,label", "Köln Rome", "cp1252"),
        ("x,label", "Ação °C", "cp1252"),
        ("Fläche,Preis €", "1 2", "cp1252"),
        ("x,label", "£5 £7", "cp1252"),
        ("x,label", "€5 €6", "cp1252"),
        ("x,label", "5µm 6µm", "cp1252"),
        ("x,label", "naïve none", "cp1252"),
        ("price (£),label", "a b", "cp1252"),
        ("wiek,miasto", "Łódź Kraków Gdańsk", "cp1250"),
        ("x,label", "男 女", "gbk"),
        ("x,label", "狗", "gbk"),
        ("x,label", "合格 不合格", "gbk"),
        ("面积,城市", "北京 上海", "gbk"),
        ("価格,種類", "りんご みかん", "shift_jis"),
        ("時間,地點", "台北 高雄 台中", "big5"),
        ("цена,город", "Москва Казань", "cp1251"),
        ("가격,도시", "서울 부산", "euc-kr"),
    ],
)
def test_encoding_of_a_table_is_detected(header, labels, encoding, tmp_path):
    text = write_table(tmp_path / "table.csv", header, labels, encoding)
    assert read_text(tmp_path / "table.csv", 10_000) == text


def test_detected_legacy_encoding_logs_a_sample_and_the_field(tmp_path, log_records):
    write_table(tmp_path / "table.csv", "x,label", "男 女", "gbk")
    read_text(tmp_path / "table.csv", 10_000)
    assert "is read as gb18030: '男 女'. If that is wrong, save it as UTF-8, or set data.encoding." in log_records.text


def test_uncertain_encoding_raises_input_error_unless_it_is_stated(tmp_path):
    text = write_table(tmp_path / "table.csv", "x,label", "м ж", "cp1251")
    with pytest.raises(InputError, match=r"encoding is uncertain.*data\.encoding"):
        read_text(tmp_path / "table.csv", 10_000)
    assert read_text(tmp_path / "table.csv", 10_000, encoding="cp1251") == text


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8", "utf-16"])
def test_stated_candidate_yields_only_to_unicode(encoding, tmp_path):
    text = write_table(tmp_path / "table.csv", "x,label", "м ж", encoding)
    assert read_text(tmp_path / "table.csv", 10_000, legacy_encodings=["cp1251"]) == text


def test_wrong_stated_encoding_raises_input_error(tmp_path):
    write_table(tmp_path / "table.csv", "x,label", "Köln", "cp1252")
    with pytest.raises(InputError, match="not valid utf-8"):
        read_text(tmp_path / "table.csv", 10_000, encoding="utf-8")


def test_binary_file_raises_input_error(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(9))
    with pytest.raises(InputError, match="not a text file"):
        read_text(tmp_path / "x.npy", 10_000)


def test_truncated_gzip_file_raises_input_error(tmp_path):
    (tmp_path / "text.gz").write_bytes(gzip.compress(b"text" * 100)[:-9])
    with pytest.raises(InputError, match="gzip file is damaged"):
        read_text(tmp_path / "text.gz", 10_000)


def test_file_over_the_size_limit_raises_input_error(tmp_path):
    (tmp_path / "large.txt").write_text("x" * 11)
    with pytest.raises(InputError, match="limit of 10 bytes"):
        read_text(tmp_path / "large.txt", 10)
