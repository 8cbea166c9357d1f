//! The result as a bar chart.

/// The first layouts are so large that they would flatten the rest, so bars are cut off here.
const WIDEST: f64 = 12.0;
const BAR_PIXELS: f64 = 400.0;
const ROW_PIXELS: usize = 28;

pub fn draw(rows: &[(&str, u64)], deltas: u64) -> String {
    let bar = |(position, &(name, bytes)): (usize, &(&str, u64))| {
        let (per_delta, y) = (bytes as f64 / deltas as f64, 40 + position * ROW_PIXELS);
        let (width, cut) = (
            per_delta.min(WIDEST) / WIDEST * BAR_PIXELS,
            if per_delta > WIDEST { "⋯ " } else { "" },
        );
        let (colour, text_y) =
            (if name.starts_with("dsh") { "#2f5fd0" } else { "#aab1bf" }, y + 14);
        format!(
            "<text x='222' y='{text_y}' text-anchor='end'>{}</text><rect x='230' y='{y}' width='{width:.0}' height='19' fill='{colour}'/>\
             <text x='{:.0}' y='{text_y}'>{cut}{per_delta:.2}</text>\n",
            name.replace('\'', "’"),
            236.0 + width,
        )
    };
    let (bars, height): (String, _) =
        (rows.iter().enumerate().map(bar).collect(), 48 + rows.len() * ROW_PIXELS);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 710 {height}' width='710' font-family='sans-serif' font-size='13' fill='#1b1e25'>\n\
         <rect width='710' height='{height}' fill='#fff'/><text x='230' y='24' font-weight='bold'>Bytes a delta (less is better)</text>\n{bars}</svg>\n"
    )
}
