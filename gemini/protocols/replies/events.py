"""Splitting a stream into server-sent events, in whatever form a gateway has passed them on."""

import codecs
import re

_LINE_END = re.compile(r"\r\n|\r|\n")
# Such as a gateway's keep-alive comments.
_NOT_DATA = (":", "event:", "id:", "retry:")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


class EventDecoder:
    """Gives the text of each event. The provider writes an error that ends a stream as bare JSON, on several lines."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        self._line: list[str] = []
        self._follows_return = False
        self._data: list[str] = []
        self._bare: list[str] = []
        self._depth = 0

    def feed(self, data: bytes) -> list[str]:
        """Empty data marks the end of the stream, and gives what is left."""
        text = self._decoder.decode(data, final=not data)
        if text:
            # The two characters that end a line can come apart.
            text, self._follows_return = text.removeprefix("\n" * self._follows_return), text.endswith("\r")
        first, *others = _LINE_END.split(text if data else f"{text}\n\n")
        self._line.append(first)
        events = []
        for following in others:
            events.append(self._take("".join(self._line)))
            self._line = [following]
        events.append("" if data else "".join(self._bare))
        return [event for event in events if event.strip()]

    def _take(self, line: str) -> str:
        """The event that this line completes, if any."""
        if not line:
            event, self._data = "\n".join(self._data), []
            return event
        if line.startswith("data:"):
            self._data.append(line.removeprefix("data:").removeprefix(" "))
        elif not line.startswith(_NOT_DATA):
            self._bare.append(line)
            outside_strings = _STRING.sub("", line)
            self._depth += outside_strings.count("{") - outside_strings.count("}")
            if self._depth <= 0:
                event, self._bare, self._depth = "".join(self._bare), [], 0
                return event
        return ""
