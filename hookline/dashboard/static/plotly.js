// Loads the chart library when a chart is first wanted. It is large, and the other tabs do without it.

let loading;

export const plotly = () =>
  (loading ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: "plotly/plotly.min.js" });
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => reject(new Error("The chart library did not load. Reload the page."));
    document.head.append(script);
  }));

export const CONFIG = {
  displayModeBar: false,
  showTips: false,
  doubleClick: false,
  showAxisDragHandles: false,
};
export const LOOK = {
  paper_bgcolor: "transparent",
  plot_bgcolor: "transparent",
  font: { size: 11 },
  showlegend: false,
  hovermode: false,
};

/** plotly reads markup in labels, and the user's text must stay text. */
export const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
