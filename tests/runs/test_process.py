from rljob.local.process import Program


def test_last_words_are_errors_and_not_warnings_that_quote_one(tmp_path):
    log = tmp_path / "log"
    log.write_text(
        "(APIServer pid=1) WARNING 12-25 A low ulimit can cause `OSError: Too many open files`\n"
        "(EngineCore pid=2) ERROR 12-25 AttributeError: no such operator\n"
        "shutting down\n"
    )
    assert Program([], {}, log).last_words() == f"AttributeError: no such operator (see {log})"
