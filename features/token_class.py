"""The kind of token at each end of the context."""

from harness import Column, Contexts, feature


@feature
def token_class(contexts: Contexts) -> dict[str, Column]:
    tabulate = contexts.vocabulary.tabulate
    return {
        "starts_with_space": tabulate(str.isspace)[contexts.oldest_token],
        "starts_with_capital": tabulate(str.istitle)[contexts.oldest_token],
        "ends_with_newline": tabulate(lambda text: text == "\n")[contexts.newest_token],
    }
