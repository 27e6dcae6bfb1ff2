"""How vendors differ: who they are, what they refuse, how they count and how they complain.

This is only data. Each entry has its source: a page, a file of the vendor's SDK, or the words with
which the vendor refuses a request that lacks the quirk.
"""

import re
from typing import NamedTuple

# Who they are


class Vendor(NamedTuple):
    """A company that serves models, recognised by a model name's prefix or by the address."""

    host: str
    """A pattern for the end of the vendor's host names."""
    convention: str
    """The vendor's `gen_ai.provider.name` (opentelemetry.semconv, `GenAiProviderNameValues`)."""
    chat_url: str = ""
    """The base URL of the vendor's Chat Completions API, for models named `<vendor>:<model>`."""


VENDORS = {
    "openai": Vendor(r"openai\.com", "openai"),
    "anthropic": Vendor(r"anthropic\.com|claude\.googleapis\.com", "anthropic"),
    "gemini": Vendor(
        r"generativelanguage\.googleapis\.com",
        "gcp.gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
    ),
    "deepseek": Vendor(r"deepseek\.com", "deepseek", "https://api.deepseek.com"),
    "groq": Vendor(r"groq\.com", "groq", "https://api.groq.com/openai/v1"),
    "mistral": Vendor(r"mistral\.ai", "mistral_ai", "https://api.mistral.ai/v1"),
    "openrouter": Vendor(r"openrouter\.ai", "openrouter", "https://openrouter.ai/api/v1"),
    "azure": Vendor(r"azure\.com", "azure.ai.openai"),
    "bedrock": Vendor(r"bedrock[\w.-]*\.(amazonaws\.com|api\.aws)", "aws.bedrock"),
    "vertex": Vendor(r"aiplatform[\w.]*\.googleapis\.com", "gcp.vertex_ai"),
    "cohere": Vendor(r"cohere\.(ai|com)", "cohere"),
    "moonshot": Vendor(r"moonshot\.(ai|cn)", "moonshot_ai"),
    "perplexity": Vendor(r"perplexity\.ai", "perplexity"),
    "xai": Vendor(r"api\.x\.ai", "x_ai"),
}


# What they refuse


class Quirk(NamedTuple):
    """A change that requests need for some vendors, or for some models whoever serves them."""

    source: str
    vendors: tuple[str, ...] = ()
    models: str = ""
    """A pattern that is searched for in the model's name."""

    def holds_for(self, vendor: str, model: str) -> bool:
        return vendor in self.vendors or bool(self.models and re.search(self.models, model, re.I))


NEW_NAME_FOR_CAP = Quirk(
    "openai.types.chat.completion_create_params: reasoning models refuse `max_tokens`",
    vendors=("openai", "azure"),
    models=r"^(gpt-[5-9]|o[134]\b)",
)
NO_STREAM_OPTIONS = Quirk(
    "'Extra inputs are not permitted'; it reports usage unasked", ("mistral",)
)
NEVER_FORCED_TO_CALL = Quirk(
    """Claude: 'tool_choice: type "tool" and "any" are not supported for this model'. """
    "DeepSeek and Kimi refuse it while they think.",
    vendors=("deepseek", "moonshot"),
    models="claude|deepseek|kimi",
)
MISTRAL_HISTORY = Quirk(
    "mistral_common.protocol.instruct.validator: a call's id is nine letters and digits, and no "
    "user speaks straight after a tool",
    vendors=("mistral",),
    models="mi[sx]tral|(code|dev|magi|mini)stral|pixtral",
)
REASONING_WITH_EVERY_CALL = Quirk(
    "DeepSeek: 'The `reasoning_content` in the thinking mode must be passed back to the API'. "
    "Kimi: 'reasoning_content is missing in assistant tool call message'.",
    vendors=("deepseek", "moonshot"),
    models="^(deepseek-(v|reasoner|chat|flash)|kimi-)",
)
SIGNED_CALLS = Quirk("'Function call is missing a thought_signature'", models="gemini")
UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""The placeholder signature that a `SIGNED_CALLS` model accepts on a call made by another model."""
NO_ENCRYPTED_REASONING = Quirk(
    "'Encrypted content is not supported with this model'", models="^(ft:)?(gpt-[34]|chatgpt)"
)
CACHES_ONLY_IF_ASKED = Quirk(
    "openrouter.ai/docs/guides/best-practices/prompt-caching", models="^~?anthropic/"
)
"""This applies only at OpenRouter. Other gateways use the same model names, but may not support
`cache_control`."""

CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
"""Anthropic limits the characters of a call's id, and Responses its length."""
CHAT_CALL_ID = re.compile(r".{1,40}")
"""OpenAI limits the length of a call's id: 'string too long. Expected a string with maximum length
40'. Any character is allowed, because Kimi needs its own ids back unchanged."""
MISTRAL_CALL_ID = re.compile(r"[a-zA-Z0-9]{9}")
NOT_AT_THE_ROOT = ("anyOf", "oneOf", "allOf", "not", "enum", "const", "if", "then", "else")
"""The keywords that are refused at the root of a tool's schema. Anthropic says 'input_schema does
not support oneOf, allOf, or anyOf at the top level'. OpenAI also refuses `not` and `enum`."""
PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
"""The property names that Anthropic accepts ('Property keys should match pattern')."""
LONGEST_UNSTREAMED = 21_333
"""The largest output cap that Anthropic allows without streaming. Its SDK estimates ten minutes for
this many tokens (anthropic._base_client, `_calculate_nonstreaming_timeout`)."""


# How they count. The names are from the SDKs' types and from genai-prices' extractors.

CACHE_READS = (
    "prompt_tokens_details.cached_tokens",  # OpenAI's Chat Completions, and most others.
    "input_tokens_details.cached_tokens",  # Responses.
    "prompt_cache_hit_tokens",  # DeepSeek.
    "cached_tokens",  # Moonshot, Together and Anthropic's Chat Completions.
    "num_cached_tokens",  # Mistral, which has also used the next name.
    "prompt_token_details.cached_tokens",
    "cache_read_input_tokens",  # Databricks and LiteLLM.
    "input_tokens_details.cache_read_input_tokens",  # Perplexity.
)
CACHE_WRITES = (
    "prompt_tokens_details.cache_write_tokens",  # OpenAI and OpenRouter.
    "input_tokens_details.cache_write_tokens",
    "cache_creation_input_tokens",  # Databricks and LiteLLM.
    "prompt_tokens_details.cache_creation_input_tokens",  # Alibaba.
    "input_tokens_details.cache_creation_input_tokens",  # Perplexity.
)
TIER_SETTINGS = ("service_tier", "speed", "inference_geo")
ORDINARY_TIERS = ("auto", "default", "standard", "standard_only", "on_demand", "flex", "global")
"""None of these costs more than the standard price."""
PROJECT_TIERS = ("priority", "fast")
"""The tiers that an OpenAI project can make its default, so that they apply to a request that names
no tier (openai.types.responses.response_create_params, `service_tier`)."""
US_ONLY_FACTOR = "1.1"
"""The price multiplier for Anthropic's `inference_geo: "us"`. genai-prices lacks it, so it is taken
from LiteLLM's price table."""
LISTED_TOOLS = {"web_search": "web_searches", "file_search": "storage_searches"}
"""The server-side tools whose fees genai-prices has, and its name for each."""
TOOLS_WITHOUT_FEE = ("web_fetch", "mcp", "mcp_toolset")
"""The server-side tools that cost only the tokens they add (see the SDKs' tool and usage types)."""
SMALL_TOOLS = ("tool_search", "clock", "wait")
"""The server-side tools that have no fee and bring in no outside content."""
SEARCHING_MODEL = re.compile(r"-search-(api|preview)")
"""Matches OpenAI's search models. They search once for each request, as does any model that is
given `web_search_options`."""
STATED_COST = ("openrouter", "perplexity")
"""The providers whose own statement of a request's cost is used. Their price depends on a route or
a search that the price table does not cover."""
CLIENT_TOOLS = ("function", "custom", "namespace", "bash", "text_editor", "computer", "memory")
"""The types of tool that the client runs. The provider only describes them to the model."""
UNBOUNDED_SETTINGS = ("fallbacks", "models", "plugins", "audio", "search_parameters")
"""The settings that bring in other models or services, at other prices: Anthropic's fallbacks,
OpenRouter's fallbacks and plugins, OpenAI's speech, and xAI's search."""


# How they complain. These are searched for in an error's codes and messages.

FILTERED = (
    *("content_filter", "refusal", "sensitive"),  # OpenAI, Anthropic behind a gateway, Z.ai.
    *("safety", "recitation", "prohibited_content", "blocklist", "spii"),  # Gemini.
    *("guardrail_intervened", "content_filtered"),  # Bedrock.
)
"""The finish reasons that mean a safety system stopped a Chat Completions response."""
BROKEN_OFF = (
    *("error", "abort", "network_error"),  # OpenRouter and Mistral, vLLM, Z.ai.
    *("insufficient_system_resource", "function_call_filter", "malformed"),  # DeepSeek, Gemini.
    *("model_length", "model_context_window_exceeded"),  # Mistral and Z.ai, at a full context.
)
"""The prefixes of the finish reasons that mean a Chat Completions response failed part way."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.I)


MISALIGNED = _any_of("misalignment_policy_violation")  # openai.types.responses.response_error.
"""The provider's monitor has stopped the agent, and asks that nothing more is dispatched."""
BLOCKED = _any_of(
    r"(bio|cyber)_policy|content_policy_violation",  # openai.types.responses.response_error.
    r"invalid_prompt|flagged as potentially violating|for safety reasons",  # OpenAI.
    r"\bcontent_filter\b|ResponsibleAIPolicyViolation",  # Azure.
    r"blocked by content filtering",  # Anthropic.
    r"input was flagged|^Request blocked|(?m:^refusal$)",  # openrouter.ai/docs/api/errors.
    r"PROHIBITED_CONTENT",  # Gemini.
    r"Content Exists Risk|data_inspection_failed",  # DeepSeek, and Alibaba.
)
"""A safety system has refused this request."""
ACCOUNT = _any_of(
    # OpenAI's guide to error codes, and openai.types.responses.response_error.
    r"insufficient_quota|credit_balance_exhausted|(spend|usage)_limit_exceeded|billing_not_active",
    r"billing_hard_limit|account_deactivated|data_residency_mismatch|must be verified",
    r"invalid_api_key|unsupported_country",
    # anthropic.types.shared, and anthropic._error_classes.
    r"(authentication|billing|permission)_error|spend_limit_reached|credit balance is too low",
    r"API usage limits|organization has been disabled",
    r"organization_(on_hold|not_eligible|not_enrolled|type_not_supported|url_fetch_disabled)",
    r"cmek_(key_disabled|key_network_blocked|not_approved|\w+_unsupported)|inference_geo_required",
    r"workspace_(policy_violation|human_review)|user_profile_|claude_code_|region_not_supported",
    r"unsupported_region|(attestation|baa_confirmation|parent_organization)_required",
    # Gemini. Its daily quotas come with a `retryDelay` of seconds, which does not hold for them.
    r"API_KEY_INVALID|API key (not valid|expired)|pass a valid API key|FAILED_PRECONDITION",
    r"PerDayPerProject|, limit: 0\b",
    r"organization_restricted|blocked_api_access|model_terms_required",  # Groq.
    r"Incorrect API key|Arrearage",  # xAI, and Alibaba.
    r"Insufficient Balance|exceeded_current_quota|budget_exceeded",  # DeepSeek, Kimi, LiteLLM.
)
"""The account has a problem that only a person can fix, such as its key, credit or permissions."""
NO_MODEL = _any_of(
    r"model.not.found|model_decommissioned|DeploymentNotFound",  # OpenAI, Groq, Azure.
    r"invalid.model\b|Model Not Exist|not a valid model",  # Mistral, DeepSeek, OpenRouter.
    r"unknown_model|model_not_available",  # Azure, and Together.
    r"model identifier is invalid|end of its life",  # Bedrock.
    r"model\b.{0,80} (has been|is|was) (deprecated|retired|decommissioned|no longer available)",
)
"""The model is retired, or misspelt."""
CAP_SPENT = _any_of(
    r"max_tokens or model output limit was reached",  # OpenAI.
    r"max completion tokens reached",  # Groq, in JSON mode.
    r"max_tokens_exceeded",  # openrouter.components.apierrortype.
)
"""The response reached its cap, and the provider says so with an error."""
CAP_TOO_LARGE = _any_of(
    r"at most (\d+) completion tokens|max_output_tokens.*value <= (\d+)",  # OpenAI.
    r"max_tokens: \d+ > (\d+)",  # Anthropic.
    r"max_\w*tokens\W* must be less than or equal to \W?(\d+)",  # Groq.
    r"range of max_tokens (?:is|should be) \[1, ?(\d+)\]",  # DeepSeek, and Alibaba.
)
"""The output cap is above the model's own limit. The group that matches captures that limit."""
OVER_RATE_ALLOWANCE = _any_of(r"Request too large for .* per (min|day)")  # OpenAI and Groq.
"""One request has more tokens than the account may send in a minute, so waiting cannot help."""
OVERFLOW = _any_of(
    r"context.(length|window|size|limit)|string_above_max_length",  # OpenAI, vLLM, llama.cpp.
    r"input tokens exceed the configured limit|exceeds the context",  # OpenAI.
    r"prompt is too long|request_too_large|too_large_after_decoding",  # Anthropic.
    r"(document_text|request_json_values)_limit_exceeded",  # anthropic.types.
    r"maximum number of tokens allowed|payload size exceeds",  # Gemini.
    r"stopped with model_length",  # Mistral's reason for a response that has filled the context.
    r"reduce the length|maximum prompt length|current length is \d+ while",  # Groq, xAI, Cerebras.
    r"(input|prompt) (is )?too long|maximum (input|model) length",  # Bedrock, Ollama, vLLM.
    r"exceeded model token limit|range of input length|prompt exceeds max",  # Kimi, Alibaba, Z.ai.
    r"tokens \+ `max_new_tokens`|too many tokens:",  # Together and TGI, Cohere.
    r"string_too_long|payload_too_large",  # openrouter.components.apierrortype.
)
"""The request is too long for the model."""
FILE = _any_of(
    r"image|\bpdf\b|multimodal",  # As in the codes of openai.types.responses.response_error.
    r"media_(processing|download)_failed|media_urls_disabled|too much media",  # anthropic.types.
    r"invalid_file|file_data|file_url",  # OpenAI, of a document.
    r"download|robots\.txt|Cannot fetch content",  # Anthropic, OpenAI and Gemini, of a URL.
    r"content must be a string",  # Groq, for a model that reads only text.
)
"""An image or a document of the request is refused."""
STALE = _any_of(
    r"invalid_encrypted_content",  # OpenAI.
    r"signature.*thinking|thinking.*(signature|modified)",  # Anthropic.
    r"compaction_(signature_invalid|\w+_mismatch|block_)",  # anthropic.types.
    r"(corrupted|invalid) thought.signature|thought.signature is not valid",  # Gemini.
)
"""The provider no longer accepts content that it signed or encrypted earlier."""
BAD_GENERATION = _any_of(r"tool_use_failed|json_validate_failed|output_parse_failed")  # Groq.
"""The provider rejected its own model's output. A retry may succeed."""
STATUSES = {
    429: _any_of(r"rate_limit|slow_down|overloaded"),
    404: _any_of(r"Unexpected endpoint"),  # LM Studio.
    400: _any_of(r"invalid_request|BadRequestError|INVALID_ARGUMENT|(?m:^\w*image\w*$)"),
}
"""The patterns that imply each HTTP status, for an error that arrives inside a 200 without one."""
WAIT = re.compile(r"(?:try again in|retry in|retry after|retryDelay) ((?:[\d.]+ ?[a-z]+)+)", re.I)
"""Finds the retry delay in an error. OpenAI and Groq say 'try again in 1m2.5s', Azure says 'retry
after 6 seconds', and Gemini sends a `RetryInfo`."""
TRANSIENT_STATUSES = (408, 409, 424, 425, 429, 498, 499)
"""The statuses that are worth a retry, besides 5xx. The SDKs retry 408, 409 and 429. Bedrock sends
424 when its model fails, Groq 498 when its flex tier is full, and Gemini 499 when it has
cancelled."""
