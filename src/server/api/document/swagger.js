// Starts Swagger UI, with a way back to the pages, and with one plain picker for a publish's files.
const statehouse = ({ React }) => {
  const element = React.createElement;

  // The stock widget has a picker for each item, and after a removal shows one file while it sends another.
  const Files = ({ onChange, disabled }) => {
    React.useEffect(() => void onChange([]), []);
    return element("input", { type: "file", multiple: true, disabled, onChange: (event) => onChange([...event.target.files]) });
  };

  return {
    wrapComponents: {
      JsonSchema_array: (Original) => (props) =>
        element(props.schema.getIn(["items", "format"]) === "binary" ? Files : Original, props),
      BaseLayout: (Original) => (props) =>
        element(
          React.Fragment,
          null,
          element(
            "nav",
            { className: "statehouse" },
            element("a", { href: "/" }, "← Statehouse"),
            element("span", null, "If this server needs a token, give it to Authorize below. Signing in to the pages is separate, and only lets you read here."),
          ),
          element(Original, props),
        ),
    },
  };
};

window.onload = () => {
  document.title = "API · Statehouse";
  window.ui = SwaggerUIBundle({
    dom_id: "#swagger-ui",
    url: "/openapi.json",
    validatorUrl: "none",
    deepLinking: true,
    tryItOutEnabled: true,
    defaultModelsExpandDepth: 0,
    presets: [SwaggerUIBundle.presets.apis],
    plugins: [statehouse],
  });
};
