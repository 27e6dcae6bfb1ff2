import pytest

from exagent import Agent, Budget, File, InvalidInput, Map, Pipeline, Step, read_file
from exagent.testing import FunctionModel

PDF = b"%PDF-1.4 /Type /Pages /Type /Page /Type/Page"


def describer():
    return Agent("a", FunctionModel(lambda request: repr(request.messages[0].parts)))


def test_a_file_is_read_from_a_path_or_named_by_a_url(tmp_path):
    (tmp_path / "Bill.PDF").write_bytes(PDF)
    bill = read_file(tmp_path / "Bill.PDF")
    assert (bill.media_type, bill.name, bill.tokens) == ("application/pdf", "Bill.PDF", 16_000)
    assert File.from_url(" http://127.0.0.1/a.JPG?size=2 ").media_type == "image/jpeg"
    assert File(b"x", " Image/JPG; q=1").media_type == "image/jpeg"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: read_file("no-such.png"), "Cannot read"),
        (lambda: File(b"", "image/png"), "not empty"),
        (lambda: File("text", "image/png"), "needs its bytes"),
        (lambda: File(b"x", "audio/wav"), "not audio/wav"),
        (lambda: File("Zürich".encode("cp1252"), "text/csv"), "not UTF-8"),
        (lambda: File.from_url("file:///etc/hosts"), "starts with http"),
    ],
)
def test_a_file_that_no_provider_would_take_is_refused(make, message):
    with pytest.raises(InvalidInput, match=message):
        make()


def test_a_budget_reserves_for_an_image_and_not_for_its_bytes(rt):
    photo = File(bytes(3_000_000), "image/png")
    assert rt.run(describer(), ["What?", photo], budget=Budget(tokens=20_000)).status == "succeeded"
    assert rt.run(describer(), ["What?", photo], budget=Budget(tokens=2000)).status == "exhausted"


def test_files_pass_through_flows_tools_and_mappers(rt):
    def stamp(file: File):
        return File(file.data + b"!", file.media_type)

    files = [File(b"a", "image/png"), File(b"b", "image/gif")]
    assert rt.run(Map("m", stamp), files).output == [
        File(b"a!", "image/png"),
        File(b"b!", "image/gif"),
    ]
    ask = Step(describer(), input=lambda first, outputs: ["Is it", outputs[-1]])
    assert rt.run(Pipeline("p", [stamp, ask]), files[0]).output == repr(["Is it", files[0]])
    with pytest.raises(InvalidInput, match="texts and files, not bytes"):
        rt.run(describer(), ["What?", b"raw"])
