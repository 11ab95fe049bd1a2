"""The fields that Gemini's REST API has. It refuses any other, in either spelling."""

from typing import Any

from pydantic.alias_generators import to_camel

from tokenpace.standin.errors import Json, Refusal, invalid
from tokenpace.standin.options import Backend

# For each message, its fields. "name:Message" is checked in turn, and "name:*Message" is a map of such. A field that
# starts with "d/" or "v/" is on the Developer API or Vertex alone.
_MESSAGES = {
    "Request": """model contents:Content systemInstruction:Content generationConfig:GenerationConfig tools:Tool
        toolConfig:ToolConfig safetySettings:SafetySetting cachedContent labels continuationToken d/serviceTier d/store
        d/cacheControl v/modelArmorConfig v/outputConfig""",
    "CountRequest": """model contents:Content d/generateContentRequest:Request v/instances v/systemInstruction:Content
        v/tools:Tool v/generationConfig:GenerationConfig""",
    "Content": "role parts:Part",
    "Part": """text thought thoughtSignature inlineData:Blob fileData:FileData functionCall:FunctionCall
        functionResponse:FunctionResponse executableCode codeExecutionResult videoMetadata mediaResolution toolCall
        toolResponse partMetadata audioTranscription mediaProcessing speechMetadata documentMetadata spreadsheetMetadata
        audioMetadata imageMetadata""",
    "Blob": "data mimeType displayName",
    "FileData": "fileUri mimeType displayName",
    "FunctionCall": "id name args partialArgs willContinue",
    "FunctionResponse": "id name response parts willContinue scheduling",
    "GenerationConfig": """temperature topP topK candidateCount maxOutputTokens stopSequences responseLogprobs logprobs
        presencePenalty frequencyPenalty seed responseMimeType responseSchema:Schema responseJsonSchema responseFormat
        responseModalities mediaResolution speechConfig thinkingConfig:ThinkingConfig imageConfig enableAffectiveDialog
        translationConfig audioTranscriptionConfig d/enableEnhancedCivicAnswers v/routingConfig v/modelConfig
        v/audioTimestamp""",
    "ThinkingConfig": "includeThoughts thinkingBudget thinkingLevel",
    "Tool": """functionDeclarations:Function googleSearch googleSearchRetrieval googleMaps codeExecution urlContext
        computerUse fileSearch mcpServers v/retrieval v/enterpriseWebSearch v/parallelAiSearch v/exaAiSearch""",
    "Function": "name description behavior parameters:Schema parametersJsonSchema response:Schema responseJsonSchema",
    "ToolConfig": "functionCallingConfig retrievalConfig includeServerSideToolInvocations",
    "SafetySetting": "category threshold v/method",
    "Schema": """type format title description nullable enum default example required propertyOrdering pattern minimum
        maximum minItems maxItems minLength maxLength minProperties maxProperties items:Schema anyOf:Schema
        properties:*Schema v/additionalProperties v/ref v/defs:*Schema""",
}


def _fields(backend: Backend, listing: str) -> dict[str, str]:
    entries = [entry.removeprefix(f"{backend[0]}/") for entry in listing.split()]
    return {name: inner for name, _, inner in (entry.partition(":") for entry in entries if "/" not in entry)}


_BACKENDS: tuple[Backend, ...] = ("developer", "vertex")
FIELDS = {backend: {name: _fields(backend, listing) for name, listing in _MESSAGES.items()} for backend in _BACKENDS}


def check_fields(value: Any, message: str, backend: Backend, path: str = "") -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            check_fields(item, message, backend, f"{path}[{index}]")
        return
    for name, item in value.items():
        inner = "" if item is None else FIELDS[backend][message].get(to_camel(name) if "_" in name else name)
        if inner is None:
            raise _unknown(name, path)
        if inner:
            members = list(item.values()) if inner.startswith("*") else item
            check_fields(members, inner.removeprefix("*"), backend, f"{path}.{name}".lstrip("."))


def check_stable_version(model: str, body: Json, config: Json) -> None:
    """What the Developer API has on v1beta and not on v1. `body` and `config` have camelCase keys."""
    if model.endswith("-latest"):
        raise Refusal(404, "NOT_FOUND", f"models/{model} is not found for API version v1.")
    if "cachedContent" in body:
        raise _unknown("cachedContent", "")
    if "speechConfig" in config:
        raise _unknown("speechConfig", "generation_config")


def _unknown(name: str, path: str) -> Refusal:
    where = f" at '{path}'" if path else ""
    return invalid(f'Invalid JSON payload received. Unknown name "{name}"{where}: Cannot find field.')
