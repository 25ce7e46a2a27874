"""The conversation of an episode of `llm.env` or `llm.tools`, as messages and as token ids."""

from headrace.llm.data.calls import with_ids
from headrace.llm.data.chat import Chat
from headrace.llm.data.history import TokenHistory
from headrace.llm.data.messages import normalised
from headrace.llm.data.replies import Reply
from headrace.llm.types import Message, PromptTask, Trajectory, Turn
from headrace.log import ignoring


class Conversation:
    """Turns a trajectory's messages into each turn's context, and each turn into a message."""

    def __init__(
        self, chat: Chat, task: PromptTask, trajectory: Trajectory, stop_tokens: frozenset[int]
    ) -> None:
        self._chat, self._task, self._trajectory = chat, task, trajectory
        self._history, self._prompt = TokenHistory(chat, stop_tokens), ""

    def context(self) -> list[int]:
        """The ids for the next turn. Raises `ValueError` if the model cannot be given them."""
        self._prompt = self._render(generation_prompt=True)
        context, limit = self._history.encode(self._prompt), self._task.max_episode_tokens
        if not self._trajectory.turns and len(context) >= limit:
            raise ValueError(
                f"the episode opens with {len(context)} tokens, which leaves no room in {limit}; "
                "raise llm.max_episode_tokens"
            )
        return context

    def add_turn(self, turn: Turn, seed: tuple[int, ...], *, has_tools: bool) -> Reply:
        """Add the turn sampled from the last context. Returns what the environment is to get.

        The trajectory keeps the text as it was sampled, unless the template cannot take that.
        """
        chat, trajectory = self._chat, self._trajectory
        trajectory.add_turn(turn)
        self._history.add(self._prompt, turn)
        trajectory.answer = chat.answer(turn.text)
        has_channels = trajectory.answer is not None
        if not (has_tools or has_channels):
            return Reply(trajectory.messages[-1])
        reply = chat.parse(turn.text, turn.context, lenient=True)
        message, turn.is_malformed = reply.message, reply.error is not None
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": with_ids(calls, seed)}
        if has_channels or (calls and chat.needs_structure):
            trajectory.messages[-1] = message
            with ignoring(ValueError, because="the next turn then starts a branch"):
                whole = self._render(generation_prompt=False)
                self._history.add_rendering(self._prompt, turn, len(turn.context), whole)
        # If a tool hangs, the error quotes the content, so that holds the call's own text.
        return Reply(message | {"content": turn.text} if has_tools else message, reply.error)

    def _render(self, *, generation_prompt: bool) -> str:
        messages, has_begun = self._messages(), bool(self._trajectory.turns)
        replies = [number for number, m in enumerate(messages, 1) if m["role"] == "assistant"]
        history = replies[-1] if has_begun else 0
        chat = self._chat.for_row(self._task.row)
        return chat.render(
            messages, history, generation_prompt=generation_prompt, new_turn=has_begun
        )

    def _messages(self) -> list[Message]:
        """The normalised messages. A reply that continues the prompt's last one is joined to it."""
        messages, at = normalised(self._trajectory.messages), self._trajectory.prompt_messages
        if self._trajectory.turns and messages[at - 1]["role"] == "assistant":
            begun, rest = messages[at - 1 : at + 1]
            content = begun["content"] + rest["content"]
            messages[at - 1 : at + 1] = [begun | rest | {"content": content}]
        return messages
