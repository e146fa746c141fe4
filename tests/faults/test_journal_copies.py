import errno
import io
from types import SimpleNamespace

import evalcache
from evalcache.engine.cache import Cache
from evalcache.engine.single import Single
from evalcache.keys import ModelIdentity, Request, make_entry
from evalcache.run.state import current


class FullOnClosing(io.FileIO):
    def close(self):
        if not self.closed:
            super().close()
            raise OSError(errno.ENOSPC, "No space left on device")


def test_an_answer_is_stored_though_its_copy_cannot_be_closed(monkeypatch):
    monkeypatch.setattr("evalcache.engine.writer.io", SimpleNamespace(FileIO=FullOnClosing))
    model = ModelIdentity("m", {"name": "m"}, {}, verified=False)

    def ask():
        entry = make_entry(model.id, Request("q"))
        return Single(Cache.of(current()), model, entry, is_deterministic=True)

    with evalcache.session():
        ask().answer("paid for")
    with evalcache.session():
        assert ask().stored == "paid for"
