"""Conversion of any Unicode text to source that pdflatex typesets without additional packages."""

import logging
import re
import unicodedata
from functools import cache

log = logging.getLogger("wudabench")
# The source of each character that is special in TeX, or has a text command in every font encoding.
TEXT_COMMANDS = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "[": "{[}",
    "*": "{*}",
    '"': r'\texttt{"}',
    "`": "{}`{}",
    "–": "--",
    "—": "---",
    "‐": "-",
    "‘": "{}`{}",
    "’": "'",
    "“": "``",
    "”": "''",
    "ß": r"\ss{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "œ": r"\oe{}",
    "Œ": r"\OE{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
    "ı": r"\i{}",
    "©": r"\textcopyright{}",
    "®": r"\textregistered{}",
    "£": r"\pounds{}",
    "€": r"\texteuro{}",
}
# Pairs of a character and its source in math mode. The LaTeX kernel defines all these commands.
MATH_SYMBOLS = r"""
    → \to  ← \leftarrow  ↔ \leftrightarrow  ⇒ \Rightarrow  ⇐ \Leftarrow  ⇔ \Leftrightarrow
    ↑ \uparrow  ↓ \downarrow  ↦ \mapsto  ↗ \nearrow  ↘ \searrow  ⟶ \longrightarrow
    ± \pm  ∓ \mp  × \times  ÷ \div  − -  ⁄ /  · \cdot  ⋅ \cdot  • \bullet  ∘ \circ  ∗ \ast
    ≤ \leq  ≥ \geq  ≠ \neq  ≈ \approx  ≡ \equiv  ∼ \sim  ≃ \simeq  ∝ \propto  ≪ \ll  ≫ \gg
    ∈ \in  ∉ \notin  ⊂ \subset  ⊆ \subseteq  ⊃ \supset  ∪ \cup  ∩ \cap  ∅ \emptyset
    ∀ \forall  ∃ \exists  ¬ \neg  ∧ \wedge  ∨ \vee  ⊕ \oplus  ⊗ \otimes  ⊤ \top  ⊥ \perp
    ∞ \infty  ∂ \partial  ∇ \nabla  ∑ \sum  ∏ \prod  ∫ \int  √ \surd  ‖ \|  ⟨ \langle  ⟩ \rangle
    ° ^\circ  ′ '  † ^\dagger  ‡ ^\ddagger  § \mathsection  ★ \star  ⋆ \star  ✓ \surd  ✗ \times
    ℓ \ell  ∆ \Delta  ε \varepsilon  ϵ \epsilon  φ \varphi  ϕ \phi  ς \varsigma  ο o
    α \alpha  β \beta  γ \gamma  δ \delta  ζ \zeta  η \eta  θ \theta  ι \iota  κ \kappa
    λ \lambda  μ \mu  ν \nu  ξ \xi  π \pi  ρ \rho  σ \sigma  τ \tau  υ \upsilon  χ \chi  ψ \psi
    ω \omega  Γ \Gamma  Δ \Delta  Θ \Theta  Λ \Lambda  Ξ \Xi  Π \Pi  Σ \Sigma  Υ \Upsilon
    Φ \Phi  Ψ \Psi  Ω \Omega
"""
# The Greek capitals that have no command, because they look like Latin ones.
GREEK_CAPITALS = dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX"))
COMMANDS = (
    TEXT_COMMANDS
    | GREEK_CAPITALS
    | {symbol: f"${source}$" for symbol, source in re.findall(r"(\S) (\S+)", MATH_SYMBOLS)}
)
# The accent command of each combining character.
ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
    )
)
# By the tag of a Unicode decomposition, the command that raises or lowers its characters.
SCRIPT_COMMANDS = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}
# The length of the longest word of a paragraph in which no line break is allowed.
MAX_UNBROKEN_LENGTH = 16
# A part of a longer word. It ends at a separator if there is one.
WORD_PART_PATTERN = re.compile(rf"[^=/_]{{1,{MAX_UNBROKEN_LENGTH}}}[=/_]?|.")


def escape_latex(text: str) -> str:
    """Return LaTeX source that displays `text` literally.

    A character that the standard fonts lack is displayed as its code point, with a warning.
    """
    # A hyphen that starts a number is a minus sign.
    text = re.sub(r"(?<![^\s(])-(?=\d)", "−", unicodedata.normalize("NFC", text))
    # TeX would join consecutive hyphens into a dash.
    parts = re.split(r"(?<=-)(?=-)", text)
    return "{}".join("".join(map(_escape_character, part)) for part in parts)


def escape_paragraph(text: str) -> str:
    """Return `escape_latex(text)`, with line breaks allowed inside long words."""
    words = []
    for word in unicodedata.normalize("NFC", text).split():
        parts = WORD_PART_PATTERN.findall(word) if len(word) > MAX_UNBROKEN_LENGTH else [word]
        words.append(r"\allowbreak{}".join(map(escape_latex, parts)))
    return " ".join(words)


@cache
def _escape_character(character: str) -> str:
    if character in COMMANDS:
        return COMMANDS[character]
    if character.isspace() or unicodedata.category(character) in ("Cc", "Cf"):
        return " "
    if character.isascii():
        return character
    base, *marks = list(unicodedata.normalize("NFD", character))
    has_glyph = base.isalpha() and (base.isascii() or base in COMMANDS)
    if marks and has_glyph and all(mark in ACCENTS for mark in marks):
        source = _escape_character(base)
        for mark in marks:
            source = rf"\{ACCENTS[mark]}{{{source}}}"
        return source
    equivalent = unicodedata.normalize("NFKC", character)
    if equivalent != character:
        tag = unicodedata.decomposition(character).partition(" ")[0]
        return f"{SCRIPT_COMMANDS.get(tag, '')}{{{escape_latex(equivalent)}}}"
    code_point = f"U+{ord(character):04X}"
    log.warning(
        "pdflatex has no glyph for %r, so .tex files show %s; set `latex_label` to replace it.",
        character,
        code_point,
    )
    return f"{{[}}{code_point}]"
