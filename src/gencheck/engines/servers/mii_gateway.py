"""DeepSpeed-MII's REST gateway. Never probe it freely: a GET of /terminate shuts it down."""

from typing import Any, ClassVar
from urllib.parse import quote

from gencheck.engines.server import same_names, translated
from gencheck.engines.servers.mii_base import MiiServer, mii_info, stop_field
from gencheck.engines.servers.routed import RoutedServer
from gencheck.engines.servers.spelling import no_top_k_as
from gencheck.engines.transport import Transport
from gencheck.readers.openai_reply import finish_reason
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Reply
from gencheck.records.request import Request

_OFFERED = same_names("temperature", "top_k", "top_p", "ignore_eos") | {"max_tokens": "max_new_tokens"}
# min_new_tokens counts the prompt too, so it is passed on but not offered.
_FIELDS = _OFFERED | {"min_tokens": "min_new_tokens"}


class MiiGateway(MiiServer, RoutedServer):
    route: ClassVar[str] = "/mii/(.+)"

    @classmethod
    def recognises_root(cls, transport: Transport) -> bool:
        # Many servers have /healthz; the gateway has nothing else.
        others = ("/", "/health", "/v1/models")
        return transport.look("/healthz") == "ok" and all(transport.look(path) is None for path in others)

    def describe(self) -> EngineInfo:
        return mii_info(
            kind="mii-gateway",
            name="DeepSpeed-MII's gateway",
            served_name=self._deployment(),
            offers={"native": ["prompt", "stop_tokens", *_OFFERED]},
        )

    def _deployment(self) -> str:
        """The gateway lists nothing, so the name is confirmed with a request that holds no prompt."""
        asked, model = self.options.served_name, (self.options.model or "").rstrip("/")
        # MII names a deployment after the model's whole hub name, or after the last part of its folder.
        names = ("" if model.startswith((".", "/")) else model, model.rpartition("/")[2])
        usual = [f"{name}-mii-deployment" for name in dict.fromkeys(names) if name]
        for name in [asked] if asked else usual:
            if self.transport.post_if_offered(_path(name), {"prompts": []}) == []:
                return name
        raise GencheckError(
            f"{self.transport.url} looks like DeepSpeed-MII's gateway, but no deployment answers under "
            f"{asked or 'the usual name'}; give the whole URL, {self.transport.url}/mii/DEPLOYMENT_NAME "
            "(or openai:URL, if it is another server)."
        )

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        body = {"prompts": [request.prompt], **translated(no_top_k_as(request, None).settings, _FIELDS)}
        if request.settings.temperature == 0:
            del body["temperature"]
            body["do_sample"] = False
        return _path(str(self.info.served_name)), body | stop_field(request)

    def decode(self, request: Request, events: list[Any]) -> Reply:
        answer = events[0][0]
        return Reply(
            text=answer["generated_text"],
            finish_reason=finish_reason(answer.get("finish_reason")),
            prompt_tokens=answer.get("prompt_length"),
            completion_tokens=answer.get("generated_length"),
        )

    def generate(self, request: Request) -> Reply:
        return super().generate(request.but(stream=None))


def _path(deployment: str) -> str:
    return f"/mii/{quote(deployment)}"
