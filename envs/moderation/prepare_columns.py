"""The columns of a chat log. The command's help reads this, so it imports nothing."""

NO_COLUMN = "none"

# For each role: what it holds, and the names tried in order when the user gives none.
COLUMNS = {
    "thread": (
        "the conversation's id",
        "thread_id thread conversation_id conversation conv_id dialogue_id dialog_id chat_id "
        "match_id session_id channel_id channel room_id room",
    ),
    "user": (
        "the author's id",
        "user_id author_id sender_id speaker_id player_id user author sender speaker player "
        "username",
    ),
    "text": ("the message", "text message_text comment_text message content body comment msg"),
    "label": (
        "1 for toxic, 0 for benign, empty if unknown",
        "toxic is_toxic toxicity_label label abusive is_abusive",
    ),
    "score": (
        "your classifier's toxicity score, 0 to 1",
        "toxicity_score toxic_score toxicity score",
    ),
    "language": ("a language code or name", "language lang language_code lang_code locale"),
    "order": (
        "a time or a position in the thread",
        "position message_index turn timestamp created_at sent_at created_utc datetime ts time",
    ),
}
