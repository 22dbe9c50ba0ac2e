"""A study's data, held in memory so that it can be sent to workers."""

import threading
from typing import Any

from caffe import _core
from caffe.data import sources
from caffe.data.splits import Origin, Splits

_lending = threading.Lock()


class StudyData(Splits):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._records: dict[object, _core.Records] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_records": {}}

    def source(self, split: str, backend: _core.Backend, rows: range | None = None) -> str:
        """A Data layer's source for some rows. All runs on a device share one copy of them."""
        rows = rows or range(self.size(split))
        source = f"study:{self.checksum}/{split}/{rows.start}-{rows.stop}"
        key = sources.sharing_key(source, backend)
        with _lending:
            if key not in self._records:
                reader = self.reader(split, slice(rows.start, rows.stop))
                self._records[key] = sources.records_of(reader)
            sources.resident[key] = self._records[key]
        return source
