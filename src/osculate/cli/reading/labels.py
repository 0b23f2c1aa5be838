"""The words with which people and spreadsheets label a row of totals."""

import re

# Sums and means. Such a word alone in its cell seldom names a sample.
TOTALS = """
    (?:sub-?|grand|sous-|del)?tota(?:l|ls|le|li|les|ux|is|al|lt) sums? subtotaal eindtotaal
    (?:zwischen|gesamt|end)?summe gesamt insgesamt (?:gesamt|teil)?ergebnis somme somma soma suma
    summa som razem ogółem celkem součet összesen yhteensä toplam jumlah tổng σύνολο σ
    итого итог всего сумма разом means? averages? avg mittelwert mittel durchschnitt moyenne media
    média promedio gemiddelde medel medelvärde średnia průměr keskiarvo átlag ortalama среднее
"""
UNSPACED_TOTALS = "合计 合計 总计 總計 総計 小计 小計 总和 汇总 集計 平均 합계 총계 소계 평균 ∑"
# Other statistics. These words are also names, states and units, so alone they prove nothing.
STATISTICS = r"""
    all overall tot ave ø median[ae]? médiane min max minimum maximum range count anzahl n sd s\.d
    std stdev stddev stdv stabw deviation standardabweichung écart-type desviación var variance
    se sem stderr error cv rsd
"""

_TOTALS, _UNSPACED = "|".join(TOTALS.split()), "|".join(UNSPACED_TOTALS.split())
_ALL = "|".join([_TOTALS, *STATISTICS.split()])
# For DuckDB, whose \b knows only ASCII. Group 1 is the word, if the script has spaces.
ANY_LABEL = rf"(?i)(?:^|\PL)({_ALL})(?:\PL|$)|{_UNSPACED}"
_MENTION = re.compile(rf"(?<![^\W\d_])(?:{_TOTALS})(?![^\W\d_])|{_UNSPACED}", re.I)
_ALONE = re.compile(rf"\W*(?:grand |sub )?(?:{_TOTALS}|{_UNSPACED})(?: g[eé]n[eé]ral)?\W*", re.I)


def mentions_total(cells: list[str]) -> bool:
    """As "North total" does, but also "total nitrogen"."""
    return any(map(_MENTION.search, cells))


def says_total(cells: list[str]) -> bool:
    return any(map(_ALONE.fullmatch, cells))
