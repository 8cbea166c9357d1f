//! Markdown for the web page. What a model writes stays text: it can neither run nor fetch.

mod code;
mod delimiters;
mod formulas;
mod tables;
mod tree;

use std::fmt;
use std::ops::Range;

use comrak::nodes::NodeValue;
use comrak::{Arena, Node, Options};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::formulas::Formulas;
use crate::{ApiError, ErrorCode, limits};

/// The parser's tree can take two hundred times its text, so a longer text is shown as it is.
const PARSED_BYTES: usize = 256 << 10;
/// The parser pads every row to the width of its table, so a short text can ask for millions.
const TABLE_CELLS: usize = 100_000;
/// Highlighting is slow, so one call does only so much of it.
const HIGHLIGHTED_BYTES: usize = 128 << 10;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Rendered {
    pub html: String,
    /// How much of the text it covers, in UTF-16 units.
    pub length: usize,
}

fn options(text: &str) -> Options<'static> {
    let mut options = Options::default();
    options.extension.strikethrough = true;
    options.extension.tasklist = true;
    options.extension.cjk_friendly_emphasis = true;
    options.extension.table = most_table_cells(text) <= TABLE_CELLS;
    // A list of sources looks like these, and must not vanish.
    options.parse.leave_link_reference_definitions = true;
    // A model breaks a line where it means one, as in a poem.
    options.render.hardbreaks = true;
    options
}

fn escaped(text: &str) -> String {
    let mut html = String::new();
    comrak::html::escape(&mut html, text).expect("a string takes any text");
    html
}

/// Takes each line to be a row as wide as the widest since the last blank line.
fn most_table_cells(text: &str) -> usize {
    let (mut width, mut cells) = (0, 0);
    for line in text.replace("\r\n", "\n").split(['\n', '\r']) {
        let is_blank = line.trim_matches([' ', '\t']).is_empty();
        width = if is_blank { 0 } else { width.max(line.matches('|').count()) };
        cells += width;
    }
    cells
}

/// HTML that refuses to grow past the room that is left.
struct BoundedHtml<'a> {
    html: String,
    room: &'a mut usize,
}

impl fmt::Write for BoundedHtml<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        *self.room = self.room.checked_sub(text.len()).ok_or(fmt::Error)?;
        self.html.write_str(text)
    }
}

/// With `partial`, each text stops before its last block, which more text could still change.
pub fn render_all(
    texts: &[String],
    partial: bool,
    highlight: bool,
) -> Result<Vec<Rendered>, ApiError> {
    let too_large = |what: &str, limit: usize| {
        ErrorCode::TooLarge
            .because(format!("one call may {what} {} MiB; send fewer texts", limit >> 20))
    };
    if texts.len() > limits::MARKDOWN_TEXTS {
        return Err(ErrorCode::TooLarge
            .because(format!("one call may render {} texts", limits::MARKDOWN_TEXTS)));
    }
    if texts.iter().map(String::len).sum::<usize>() > limits::MARKDOWN_BYTES {
        return Err(too_large("render Markdown of", limits::MARKDOWN_BYTES));
    }
    let render_each = || {
        let (mut room, mut budget) =
            (limits::HTML_BYTES, if highlight { HIGHLIGHTED_BYTES } else { 0 });
        texts
            .iter()
            .map(|text| render(text, partial, &mut room, &mut budget))
            .collect::<Result<_, _>>()
    };
    let documents = on_large_stack(render_each)
        .ok_or_else(|| ErrorCode::Internal.because("the renderer failed"))?;
    documents.map_err(|fmt::Error| too_large("give HTML of", limits::HTML_BYTES))
}

/// Each whole text with its HTML, as if it had a call to itself. One that cannot be rendered is left out.
pub fn with_html(texts: Vec<String>) -> Vec<(String, String)> {
    let rendered = |text: String| {
        let (mut room, mut budget) = (limits::HTML_BYTES, HIGHLIGHTED_BYTES);
        let html = render(&text, false, &mut room, &mut budget).ok()?.html;
        Some((text, html))
    };
    on_large_stack(|| texts.into_iter().filter_map(rendered).collect()).unwrap_or_default()
}

fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Option<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(formulas::STACK_BYTES);
        thread.spawn_scoped(scope, work).ok()?.join().ok()
    })
}

fn render(
    text: &str,
    partial: bool,
    room: &mut usize,
    highlight_budget: &mut usize,
) -> Result<Rendered, fmt::Error> {
    let mut out = BoundedHtml { html: String::new(), room };
    if text.len() > PARSED_BYTES {
        fmt::Write::write_str(&mut out, &code::block("", text, highlight_budget))?;
        return Ok(Rendered { html: out.html, length: text.encode_utf16().count() });
    }
    let (masked, formulas) = Formulas::take_from(text, &fenced_code(text));
    let masked = if partial { &masked[..start_of_last_block(&masked)] } else { &masked };
    let length = formulas.restored(masked).encode_utf16().count();
    let (arena, options) = (Arena::new(), options(masked));
    let masked = &tables::with_every_cell(masked, &options)[..];
    let root = comrak::parse_document(&arena, masked, &options);
    let lines = line_starts(masked).windows(2).map(|line| &masked[line[0]..line[1]]).collect();
    tree::Editor { arena: &arena, lines, formulas: &formulas, highlight_budget }.edit(root);
    comrak::format_html(root, &options, &mut out)?;
    Ok(Rendered { html: out.html, length })
}

/// Where each line starts, as the parser counts them, and then where the text ends.
fn line_starts(text: &str) -> Vec<usize> {
    let breaks =
        text.match_indices(['\n', '\r']).filter(|(at, _)| !text[*at..].starts_with("\r\n"));
    [0].into_iter().chain(breaks.map(|(at, _)| at + 1)).chain([text.len()]).collect()
}

/// The whole lines that a node is on.
fn extent(node: Node<'_>, starts: &[usize]) -> Range<usize> {
    let lines = node.data().sourcepos;
    let start_of = |line: usize| starts[line.min(starts.len() - 1)];
    start_of(lines.start.line.saturating_sub(1))..start_of(lines.end.line.max(lines.start.line))
}

fn fenced_code(text: &str) -> Vec<Range<usize>> {
    if !text.contains("```") && !text.contains("~~~") {
        return Vec::new();
    }
    let (arena, starts) = (Arena::new(), line_starts(text));
    let is_fenced =
        |node: &Node<'_>| matches!(&node.data().value, NodeValue::CodeBlock(block) if block.fenced);
    let root = comrak::parse_document(&arena, text, &Options::default());
    let mut blocks =
        Vec::from_iter(root.descendants().filter(is_fenced).map(|node| extent(node, &starts)));
    // A block that its container ends may be said to reach into the next one's first line.
    for at in 1..blocks.len() {
        blocks[at - 1].end = blocks[at - 1].end.min(blocks[at].start);
    }
    blocks
}

fn start_of_last_block(text: &str) -> usize {
    // An unfinished line such as `2` may yet turn out to continue the list before it.
    let whole_lines = &text[..text.rfind('\n').map_or(0, |end| end + 1)];
    let (arena, starts) = (Arena::new(), line_starts(whole_lines));
    let root = comrak::parse_document(&arena, whole_lines, &options(whole_lines));
    // The lines of a formula that is still open could pass for blocks.
    let opens_formula = |block: &Node<'_>| {
        let opens =
            |line: &str| line.starts_with("$$") || line.starts_with(r"\[") && !line.contains(r"\]");
        !matches!(block.data().value, NodeValue::CodeBlock(_))
            && whole_lines[extent(block, &starts)].lines().map(str::trim_start).any(opens)
    };
    let last = root.children().find(opens_formula).or(root.last_child());
    last.map_or(0, |block| extent(block, &starts).start)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(text: &str, partial: bool) -> Rendered {
        render_all(&[text.to_owned()], partial, true).unwrap().remove(0)
    }

    #[test]
    fn a_small_text_cannot_ask_for_a_large_document() {
        let table =
            |rows| ["|a".repeat(500), "|-".repeat(500), "b\n".repeat(rows)].join("\n") + "\n";
        assert!(render(&table(3), false).html.starts_with("<table>"));
        assert!(render(&table(400).repeat(50), false).html.starts_with("<p>"));
        let refusal =
            render_all(&vec!["\"".repeat(PARSED_BYTES + 1); 30], false, true).unwrap_err();
        assert_eq!(refusal.code, ErrorCode::TooLarge);
        assert!(
            render(&"*<a>* ".repeat(200_000), false).html.starts_with("<pre><code>*&lt;a&gt;* ")
        );
    }

    #[test]
    fn markup_links_and_images_cannot_run_or_fetch() {
        for (text, html) in [
            ("<script>alert(1)</script>", "<p>&lt;script&gt;alert(1)&lt;/script&gt;</p>\n"),
            ("a <img src=x onerror=y>", "<p>a &lt;img src=x onerror=y&gt;</p>\n"),
            (
                "[a](JaVaScRiPt:alert(1)) [b](data:text/html,x) [c](/api/x)",
                "<p>[a](JaVaScRiPt:alert(1)) [b](data:text/html,x) [c](/api/x)</p>\n",
            ),
            (
                "![a](https://example.com/?secret)",
                "<p><a href=\"https://example.com/?secret\">a</a></p>\n",
            ),
        ] {
            assert_eq!(render(text, false).html, html);
        }
    }

    /// What a reader sees, with each formula as `∑`.
    fn seen(text: &str) -> String {
        let formula = regex::Regex::new("(?s)<math.*?</math>").unwrap();
        let html = formula.replace_all(&render(text, false).html, "∑").replace('\n', "");
        html.strip_prefix("<p>").and_then(|it| it.strip_suffix("</p>")).unwrap_or(&html).to_owned()
    }

    #[test]
    fn formulas_are_typeset_whole_wherever_they_are() {
        for (text, expected) in [
            (r"$a^*b^*$, \(x^2\) and $ y = 1 $", "∑, ∑ and ∑"),
            ("$$\na\n=\n- b\n\n+ c\n$$", "∑"),
            ("\\[\n\\begin{pmatrix} 1 & 2 \\\\ 3 & 4 \\end{pmatrix}\n\\]", "∑"),
            ("设$x$为**$y_1$**。", "设∑为<strong>∑</strong>。"),
            ("> $$\n> a\n> $$", "<blockquote><p>∑</p></blockquote>"),
            ("```math\nx\n```", "∑"),
            (r"A:\(x^2\)\(y\) B:\[y^2\]", "A:∑∑ B:∑"),
            (r"\[ f(x) \] $ n > 0 $ $n$th H$_2$O", "∑ ∑ ∑th H∑O"),
            ("\\begin{cases} 1 \\\\ 2 \\end{cases} \\(a\n+ b\\)", "∑ ∑"),
            (r"$\nosuch{<b>}$", r"<code>$\nosuch{&lt;b&gt;}$</code>"),
        ] {
            assert_eq!(seen(text), expected, "{text}");
        }
        assert!(seen("|a|b|\n|-|-|\n|$|x| < 1$|c|").contains("<td>∑</td><td>c</td>"));
        assert_eq!(
            render(r"$\begin{matrix} 1 \\ 2 \end{matrix}$", false).html.matches("<mtr").count(),
            2
        );
        let spaced = render(r"$$\begin{aligned} a \\[6pt] \boxed{b} \end{aligned}$$", false).html;
        assert!(!spaced.contains("<mn>6"));
        assert!(spaced.contains(r#"notation="box""#));
        assert!(render("$5% + 7$", false).html.contains("<mn>7</mn>"));
    }

    #[test]
    fn what_models_often_write_passes_the_check_of_the_typesetters_output() {
        for latex in [
            r"\begin{aligned} a &= \frac{1}{2} \\ &< \sqrt[3]{x} \end{aligned}",
            r"\begin{align} a &= 1 \\ b &= 2 \tag{7} \end{align}",
            r"f(x) = \begin{cases} 1 & \text{if 甲} \\ 0 & \textbf{else} \end{cases}",
            r"\left[\begin{array}{c|r} 1 & 2 \\ \hline 3 & 4 \end{array}\right]",
            r"\sum_{i=1}^n \int_0^\infty \hat{x}\,\mathrm{d}x \quad \lim_{n \to 0} \binom{n}{k}",
            r"\sum_{\substack{a \\ b}} \textcolor{red}{x} \tag{1}",
            r"\begin{split} a &= \boxed{\boxed{\frac{1}{2}}} \end{split}",
            r"\cancel{x} \color{red} \mathbb{R} \operatorname{softmax} \underbrace{a}_{b} \Big( \!",
        ] {
            assert_eq!(seen(&format!("$${latex}$$")), "∑");
        }
    }

    #[test]
    fn marks_that_are_meant_stay() {
        for text in [
            "2*3*4 = 24",
            "x**2 + y**2",
            "(a+b)*c*(d+e)",
            "__init__.py",
            "3~5天或7~9天",
            "From $5 to $10, or US$5-$10",
            "$HOME/$USER",
            "PATH=${HOME}/bin:${PATH}",
            "In bash, $$ is the PID and $! is the last job. Use $$ too.",
            "长*宽*高, 2*π*r",
            "*.js and *.ts, src/**/*.js, **/*.py",
            "__FILE__ in a/_b_/c",
            "COUNT(*), SUM(*), =SUM($A$1:$B$2), $this-$_name",
            "售价$5（约合美元$）",
            "handlers[name](args) in [main.rs](src/main.rs#L10)",
            "[注]: 这很重要",
            "g[k](a (b)) and __utf8__",
            "[x]: a (t)",
            "[](b 't') ![](c (u)) a[]()",
            "PATH=$PATH:$(pwd) ${a}${b} $(a)$(b)",
            "$5 or 6$",
            r"C:\*.txt D:\a\(b)\[c]",
            r"Move C:\app\(auth)\[id] (to D:\b\).",
            r"C:\Users\me\.config\_x",
        ] {
            assert_eq!(seen(text), text);
        }
        assert_eq!(seen("<std::vector>"), "&lt;std::vector&gt;");
        assert!(seen("m[i][j]\n\n[j]: index").starts_with("m[i][j]<"));
        assert!(seen("m[][j]\n\n[j]: index").starts_with("m[][j]<"));
        assert_eq!(seen("[a](b\n\"t\")"), "[a](b &quot;t&quot;)");
        let source = seen(r"[1]: https://a.com/a\_b?x=1&amp;y=2");
        assert!(source.contains(r#"href="https://a.com/a_b?x=1&amp;y=2""#), "{source}");
        let table = seen("|a|b|\n|-|-|\n| P(A|B) | $$ |\n|`c|d`|$$$|");
        assert!(
            table.contains(
                "<td>P(A|B)</td><td>$$</td></tr><tr><td><code>c|d</code></td><td>$$$</td>"
            ),
            "{table}"
        );
        assert!(seen("Price: $$ (fair)\n\n## Next\n\nPrice: $$$").contains("<h2>Next</h2>"));
        assert!(seen("https://a.com/$x$/b").ends_with(">https://a.com/$x$/b</a>"));
        assert!(seen("[1]: https://a.com/b").starts_with("[1]: <a href="));
        assert_eq!(seen(r"\[1\] `$a$` \$b$"), "[1] <code>$a$</code> $b$");
        assert_eq!(seen("```\necho $$\n```\n$$x$$"), "<pre><code>echo $$</code></pre><p>∑</p>");
    }

    #[test]
    fn prose_keeps_its_form() {
        for (text, expected) in [
            ("**注意：**这个 *a* ~~b~~", "<strong>注意：</strong>这个 <em>a</em> <del>b</del>"),
            ("(**Note**) (*see*)", "(<strong>Note</strong>) (<em>see</em>)"),
            ("床前明月光\n疑是地上霜", "床前明月光<br />疑是地上霜"),
            (
                "见https://example.com/a_b_c，再看",
                r#"见<a href="https://example.com/a_b_c">https://example.com/a_b_c</a>，再看"#,
            ),
        ] {
            assert_eq!(seen(text), expected);
        }
        assert!(seen("|a|\n|-:|\n|1<br>2|").contains(r#"<td align="right">1<br />2</td>"#));
        assert!(seen("```rust\nlet a;\n```").contains("hl-keyword"));
    }

    #[test]
    fn no_formula_or_code_lets_markup_through_or_overflows_the_stack() {
        let markup = r#""><img src=x>"#;
        for command in [
            "text",
            "operatorname",
            "mathrm",
            "color",
            "tag",
            "label",
            "ref",
            "eqref",
            "href",
            "mbox",
            "hspace",
        ] {
            let formula = format!(r"\{command}{{{markup}}}{{a}}");
            let text = format!(
                "${formula}$ $$\\begin{{align}}a {formula}\\end{{align}}$$\n```html {markup}\n{markup}\n```"
            );
            assert!(!render(&text, false).html.contains("<img"), "{command}");
        }
        for opening in ["{", r"\sqrt", "a^{", r"\left(", r"\not"] {
            let deep = opening.repeat(4090 / opening.len());
            assert!(render(&format!("${deep} x$"), false).html.contains('x'));
        }
        assert!(render(&">".repeat(100_000), false).html.starts_with("<blockquote>"));
    }

    #[test]
    fn a_partial_text_is_rendered_up_to_its_last_block() {
        let rendered = render("# 😀\n\n```\na\n\nb\nc", true);
        assert_eq!((&rendered.html[..], rendered.length), ("<h1>😀</h1>\n", 6));
        assert_eq!(render("$x$\n\n$$\na\n=\nb\nc\n", true).length, 5);
    }
}
