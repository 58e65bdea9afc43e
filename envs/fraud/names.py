"""The simulation's vocabulary and defaults. The command's help reads it, so it imports nothing."""

CATEGORIES = ("otp_theft", "kyc_fraud", "loan_app_fraud", "investment_fraud", "impersonation")
INTENTS = ("urgency", "authority", "empathy", "greed", "fear")
PROFILES = ("senior", "semi_urban", "young_urban")
GULLIBILITY = {"senior": 1.5, "semi_urban": 1.0, "young_urban": 0.7}
SPLITS = ("train", "validation", "test", "all")

# Cue i is bit i of a message's cues.
CUES = (
    *("urgency", "impersonation", "info_cue", "suspicious_link", "financial_lure", "greed"),
    *("fear", "authority", "empathy", "payment_ask", "code_given", "trusted_domain"),
)
WEIGHTS = ("urgency", "impersonation", "info_request", "suspicious_link")

ACTIONS = ("wait", "warn", "hold")
WAIT, WARN, HOLD = range(len(ACTIONS))
REPLIES = ("engage", "doubt", "call_bank", "comply", "question", "refuse")
ENGAGE, DOUBT, CALL_BANK, COMPLY, QUESTION, REFUSE = range(len(REPLIES))
DECISIONS = ("approve", "flag", "freeze")
APPROVE, FLAG, FREEZE = range(len(DECISIONS))

# The scores from which an analyzer warns the victim, and has the payment held.
THRESHOLD, HOLD_THRESHOLD = 0.55, 0.85
TIE = 1e-6  # so that rounding decides no comparison: 0.45 + 0.10 is not above 0.55

SCAM_WORDS = ("scam", "fraud", "smishing", "phishing", "spam")
NOVELTY_RULES = ("length", "embedding")

SCAM_SHARE = 0.5
FALSE_ALARMS = 0.02
MAX_EPISODES = 10_000_000
MAX_NEW_TOKENS = 200
DEFAULT_MODEL = "Qwen/Qwen2.5-7B-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
